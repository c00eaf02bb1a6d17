"""Keeps a script from changing the user's files: Linux isolates folders, and a Python guard has the rest."""
