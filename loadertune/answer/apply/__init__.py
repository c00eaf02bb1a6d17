"""`loadertune apply`: the answer as a change to the user's code."""
