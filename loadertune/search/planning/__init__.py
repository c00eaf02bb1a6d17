"""Says which settings are worth a trial next, and why the others are not."""
