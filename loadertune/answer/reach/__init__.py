"""Keeps an answer from the loaders that were not checked.

One call may build several loaders: a helper's, one in a loop over splits, or one whose dataset a flag picks.
origins.py finds that out from the source, and survey.py draws the conclusions for a call. Where the call can
build nothing else, it simply gets the keywords. Any other is wrapped in the function that guard.py writes,
which looks at each loader's makeup as it is built.
"""
