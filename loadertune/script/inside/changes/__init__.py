"""Finds a script's changes to its dataset, which workers miss because each has a copy."""
