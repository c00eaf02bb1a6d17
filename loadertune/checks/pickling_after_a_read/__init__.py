"""Reading a sample leaves something on the dataset that cannot be pickled, such as an open file.

Spawn and forkserver then raise, if they start workers after the script has read a sample by itself.
"""
