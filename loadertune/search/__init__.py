"""Decides what to measure next, and how sure a gain is. It starts no process and reads no real clock."""
