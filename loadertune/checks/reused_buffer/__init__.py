"""A worker overwrites a batch that it has already sent.

A tensor leaves a worker as shared memory, so a buffer that is filled again changes under the training step.
"""
