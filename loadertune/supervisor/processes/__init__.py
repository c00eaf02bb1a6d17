"""Starts, watches and ends trial processes."""
