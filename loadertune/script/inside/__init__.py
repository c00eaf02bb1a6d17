"""Runs inside the user's script, and follows it to its loaders and through a few steps."""
