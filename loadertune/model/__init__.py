"""Internal data that is never saved. Nothing here imports torch, starts a process or reads a clock."""
