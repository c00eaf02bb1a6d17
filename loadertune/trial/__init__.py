"""Runs in a trial process, which holds the dataset, or in one of that process's workers."""
