"""Answers questions about the user's code and objects. Any process may import it, since it needs no torch."""
