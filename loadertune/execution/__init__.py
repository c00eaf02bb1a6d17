"""The processes of a tuning: the supervisor, the trial processes that it starts, and several ranks."""
