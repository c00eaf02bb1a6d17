"""`loadertune exec` really trains, and puts the answer into the loaders as they are built.

`loadertune watch` shares the parts that start a script and time its loaders: launch.py,
startup/sitecustomize.py, entry.py and timer.py.
"""
