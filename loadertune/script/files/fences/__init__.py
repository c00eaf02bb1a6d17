"""The ways in which an operating system can deny a process, and all its children, the right to write."""
