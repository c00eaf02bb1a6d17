"""Switches on the imitation of a Mac's limits, which tests/imitations/mac_limits describes."""

import os

from helpers import ROOT, environment, imitating

MAC_LIMITS = ROOT / "tests" / "imitations" / "mac_limits"


def on_a_mac(with_mps=False):
    """Returns the variables to pass to `cli`, `tuned` or `environment`."""
    variables = {"PYTHONPATH": environment()["PYTHONPATH"]}
    if with_mps:
        variables = imitating("mps")
    variables["PYTHONPATH"] = f"{MAC_LIMITS}{os.pathsep}{variables['PYTHONPATH']}"
    return variables
