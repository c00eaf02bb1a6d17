"""`loadertune exec`: real training, with the answer put into the loaders as they are built."""
