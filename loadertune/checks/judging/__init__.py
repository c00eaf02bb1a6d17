"""Runs the checks over what was measured, and works out which settings are ruled out."""
