"""Takes readings, which are short passes whose samples are hashed, for the data checks to judge."""
