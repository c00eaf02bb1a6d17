"""Tuning on several ranks: rank 0 asks, and every rank's trial process answers."""
