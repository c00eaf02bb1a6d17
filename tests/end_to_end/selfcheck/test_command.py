"""Runs the whole of `loadertune selfcheck`, on this machine and on an imitated Mac and GPU."""

import getpass
import platform

import pytest
from helpers import cli, imitating, linux_only
from mac import on_a_mac

pytestmark = pytest.mark.long


def self_check(**variables):
    """Runs the self-check with these environment variables. Returns its report, and each outcome by name."""
    done = cli("selfcheck", **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {}
    for line in done.stdout.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) == 5:  # A row of three columns also has an empty cell at each end.
            _, name, outcome, _seen, _ = cells
            outcomes[name] = outcome
    return done.stdout, outcomes


@pytest.mark.windows
def test_the_self_check_passes_and_names_nothing_private():
    report, outcomes = self_check()
    for name in (
        "Five integers need no workers",
        "Batches of mixed types are timed",
        "apply trains with them",
    ):
        assert outcomes[name] == "passed"
    assert "| 3 workers" in report
    for private in ("/", "\\\\", platform.node(), getpass.getuser()):
        assert private not in report


@linux_only
def test_on_a_mac_it_tries_mps_and_the_remedies_that_are_off_there():
    report, outcomes = self_check(**on_a_mac(with_mps=True))
    assert "on mps" in report
    assert outcomes["Workers' open files are predicted"] == "passed"
    assert outcomes["reused-buffers keeps the data"] == "noted"
    assert outcomes["sample-cache keeps the data"] == "noted"


@linux_only
def test_with_cuda_it_tries_pinning_a_fork_and_the_last_device():
    report, outcomes = self_check(**imitating("cuda"))
    assert "on cuda:3" in report
    assert outcomes["pin_memory is measured"] == "passed"
    assert outcomes["CUDA is not used after a fork"] == "passed"
