"""Something holds all the workers to the same core, so that more of them load no faster."""
