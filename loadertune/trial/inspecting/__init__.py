"""Looks into a dataset: at the objects that it holds, and at what it does as it reads."""
