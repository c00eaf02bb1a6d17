"""A stream that is too long to count may not be split properly between its workers.

It gets more workers only once its split has been shown at a small scale. Short-lived processes pose as a few
of very many workers, each with its real seed, so that each share is a single file or a few dozen rows. The
shares must then be distinct, must come from one order that all workers agree on, must add up, and must not
each be cut to the length of a whole epoch.
"""
