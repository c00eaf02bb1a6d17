"""Starts, watches and ends hosts."""
