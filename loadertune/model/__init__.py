"""Plain typed data. Nothing here imports torch, starts a process or reads a clock."""
