"""Counts how often a script will read each loader, by going through its loops without doing their work.

We run only a few of a script's steps, but `if step % 500 == 0: validate()` and `if step >= limit: break`
decide what the whole run reads. So we interpret the source of the loops around the step. We call that dry run
a rehearsal. Numbers, flags and counters have their real values in it, a loader is replaced by a stand-in that
counts its batches, and everything else is UNKNOWN. None of the script's functions is really called, and none
of its objects is changed.

forecast.py is the entry point. It compares a rehearsal with the steps that really ran before it trusts it.
"""
