"""Runs in the child process: the only place that touches user code or a DataLoader."""
