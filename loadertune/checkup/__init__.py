"""`loadertune check`: the data checks alone, on the settings that the user has now.

A tuning reads the data under many settings, to learn which it may recommend. A check takes the same readings
under one setting, and asks whether any finding rules that setting out. It calibrates and times nothing.

    loader.py    chooses the settings, and has one loader read with them
    verdict.py   sorts that loader's findings into problems, doubts and notes
    target.py    checks a TARGET, and puts the result together
    script.py    checks each loader of a script
    live.py      checks an object of the calling program
    forking.py   starts the trial processes for that object
"""
