"""Makes the edits of `loadertune apply`, which puts a script's answer into the user's code.

change.py leads. project.py finds each call and checks that it may be edited, edits.py decides on each edit,
and importing.py gives the edited file its import. call.py and source_file.py change the text.
"""
