"""The code in this package runs in a trial process, which holds the dataset, or in one of its workers."""
