"""`loadertune handoff`: what it costs to move a batch between processes."""
