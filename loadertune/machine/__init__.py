"""Everything that differs between Linux, macOS and Windows. Any of our processes may use it."""
