"""The answer: which keywords and which code a call gets, and the text that says so.

`keywords.Answer` is the one account of what changes. The snippet, the screen's next steps, `exec`, `apply`
and a script's flags all render it, so they cannot disagree.
"""
