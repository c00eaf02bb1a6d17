"""Defines the requests and answers that pass between the supervisor and a trial process.

None of these classes is saved in a file, and none imports torch.
"""
