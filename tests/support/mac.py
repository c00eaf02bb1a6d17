"""Switches on the imitation of a Mac's limits, which tests/imitations/mac_limits describes."""

import os

from helpers import CASES, ROOT, SUPPORT

MAC_LIMITS = ROOT / "tests" / "imitations" / "mac_limits"


def on_a_mac(*other_imitations):
    """Returns the variables to pass to `cli`, `tuned` or `environment`."""
    folders = [MAC_LIMITS, *other_imitations, CASES, SUPPORT]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}
