"""Switches on the imitation of a Mac's limits, which tests/imitations/mac_limits describes."""

import os

from helpers import ROOT, environment, imitating

MAC_LIMITS = ROOT / "tests" / "imitations" / "mac_limits"


def on_a_mac(with_mps=False):
    """Returns the environment variables that make a command imitate a Mac, for `cli` or `tuned`."""
    variables = {"PYTHONPATH": environment()["PYTHONPATH"]}
    if with_mps:
        variables = imitating("mps")
    variables["PYTHONPATH"] = os.pathsep.join([str(MAC_LIMITS), variables["PYTHONPATH"]])
    return variables
