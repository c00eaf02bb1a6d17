"""Compares readings with one another. Several checks draw their findings from the same comparison."""
