"""Finds what a script does to its dataset outside its loader: its changes, and the samples it reads."""
