"""A process that loads keeps some memory for every sample, and only its end frees that.

Persistent workers then grow for the whole run, which no short trial would show.
"""
