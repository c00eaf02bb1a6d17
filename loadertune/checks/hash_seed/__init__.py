"""A stream may split itself with `hash(name) % num_workers`, which is wrong in spawned workers.

Python salts the hash of a text with a random number for each new interpreter. Forked workers inherit one
salt, but each spawned worker has its own, so some files are then read twice and others never. The test of a
long stream's split cannot see that, because its processes are all forked from one parent.
"""
