"""Tests the search's winner against the user's own settings, and gives the gain an interval."""
