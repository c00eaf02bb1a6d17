"""Finds the code that can change what samples depend on. Workers miss such a change, since each has a copy.

Both `loadertune run` and the check of a TARGET's setters use this. They differ only in where they start: the
first at the script's training loop, and the second at the dataset's own methods.
"""
