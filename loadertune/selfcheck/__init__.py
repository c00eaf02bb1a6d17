"""`loadertune selfcheck`: cases with known answers, for platforms that we cannot try ourselves."""
