"""Keeps an answer away from the loaders that were not checked.

One call in the source may build several loaders: it may be in a helper function, or in a loop over splits,
or a flag may pick its dataset. origins.py finds such choices in the source, and survey.py draws the
conclusions for one call. A call that can build nothing else simply gets the keywords. If its possible
datasets differ in their class, which alternatives.py finds out, it gets them under a test of that class. Any
other call is wrapped in the function that guard.py writes. That function looks at each loader's *makeup*,
which is the set of names of the classes, functions and switches that make its samples.
"""
