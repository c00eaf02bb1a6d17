"""Decides what to measure next and which settings win."""
