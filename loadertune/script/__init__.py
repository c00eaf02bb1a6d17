"""Implements `loadertune run`. These files run in the supervisor, and those in inside/ in the script."""
