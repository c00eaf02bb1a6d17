"""Tests the data checks on datasets that nobody wrote with the checks in mind.

A table of known hazards shows only that we find what we thought of. This package writes a module for each
seed, learns from plain DataLoaders which settings keep its data, and compares that with our verdict.

    cases.py         chooses a seed's ingredients
    behaviours.py    says what a dataset's state is, who writes it and who reads it
    homes.py         says where that state lives
    streams.py       says how a stream is split, shuffled, cut and packed
    draft.py         joins the pieces into a module
    truth.py         trains on plain DataLoaders, and compares what each delivers
    verdict.py       asks the real checks
    comparison.py    finds the verdicts that are wrong or timid
    fork_server.py   saves every process its import of torch

`benchmarks/generated_datasets.py` is the command.
"""
