"""Forked workers share a connection, or the position of a file, that was opened before they started.

They can then read each other's records or replies. That is a race, so equal hashes would prove nothing.
"""
