"""Trials and readings in, findings out."""
