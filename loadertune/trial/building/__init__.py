"""Builds the user's dataset and loader, and describes them to the supervisor."""
