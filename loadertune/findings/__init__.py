"""The kinds of finding. Each is declared once, as a `FindingKind`, and code makes findings from that row.

A row that only one check, remedy or framework names is declared beside it, and listed in its `kinds`.
The other rows are in this package, by topic. table.py joins them all, and manual.py writes docs/findings.md.
"""
