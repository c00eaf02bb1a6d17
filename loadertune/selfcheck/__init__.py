"""`loadertune selfcheck` runs cases with known answers, on platforms that we cannot try ourselves.

The files in cases/ are copied to an empty folder, where they are tuned and trained as a user's code would be.
Each check ends in an `Outcome`, and the outcomes are printed as Markdown for a bug report.
"""
