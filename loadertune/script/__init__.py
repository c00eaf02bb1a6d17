"""Runs in the supervisor, for `loadertune run`. The code in inside/ runs in the user's script."""
