"""Tests the data checks on datasets that nobody wrote with the checks in mind.

A table of known hazards shows only that the checks find what their authors thought of. So this package writes
a Python module with a dataset for each random seed. It trains on plain DataLoaders to learn which settings
keep that dataset's data intact, which is called the truth. It then compares the truth with the verdict, which
is the list of settings that loadertune's checks allow.

    cases.py         chooses what goes into the module for a seed
    behaviours.py    lists kinds of state that a dataset may keep, such as a cache or a counter
    homes.py         lists places where that state may live, such as an attribute or a global
    streams.py       lists ways to split, shuffle, cut and pack a stream
    draft.py         joins the pieces into the module's source
    truth.py         trains on plain DataLoaders, and compares what each delivers
    verdict.py       runs the real checks
    comparison.py    finds the verdicts that allow a wrong setting, or are too cautious
    fork_server.py   saves every process its import of torch

`benchmarks/generated_datasets.py` is the command. A seed must always give the same module, so the order of
the random draws and of the weighted lists must not change.
"""
