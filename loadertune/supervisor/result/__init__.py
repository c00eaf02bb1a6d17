"""Turns the measurements and the decision into a result, with the notes that explain it."""
