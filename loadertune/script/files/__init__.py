"""Keeps a script from changing the user's files.

The operating system denies every write by default, through one of the `fences`. Three things then let the
script carry on as if it could write: overlays, a broker outside the fence, and a Python guard in the script.
"""
