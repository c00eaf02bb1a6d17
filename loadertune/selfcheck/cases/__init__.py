"""The self-check copies this package to an empty folder, and uses it there as a user's own code."""
