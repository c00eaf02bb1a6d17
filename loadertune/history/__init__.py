"""Keeps every tuning's result in the user's state folder, so that later commands need no file name.

A saved tuning is an ordinary result file, and beside it a label that says which project, command and machine
it is for. `store.py` writes and lists them, and `choosing.py` picks the one that a command should use.
"""
