"""Runs in the command's own process: the stages of a tuning, and the decision. It loads no data."""
