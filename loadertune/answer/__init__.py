"""Turns the recommended settings into the keywords and the code that the user's call gets.

Only `keywords.Answer` decides what changes. The snippet, the screen's next steps, `exec`, `apply` and a
script's flags are all written from it, so they cannot disagree.
"""
