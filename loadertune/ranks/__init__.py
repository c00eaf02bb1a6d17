"""Several ranks as one crew: rank 0 asks, and every rank's host answers."""
