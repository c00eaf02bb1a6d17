"""Takes the readings that the checks judge."""
