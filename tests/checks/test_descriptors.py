"""Tests the prediction of how many open files a whole run needs, under each sharing strategy."""

from dataclasses import replace

import pytest
from helpers import workload_with

from loadertune.checks.judging import descriptors, memory
from loadertune.machine.resources import Resources
from loadertune.results import BatchShape, Node, Settings

LINUX = replace(
    Resources().machine("fork", None),
    platform="linux",
    memory_free=64 << 30,
    shared_memory_free=None,
    descriptor_limit=256,
)
MAC = replace(LINUX, platform="darwin")
RESTARTING = Settings(8, "spawn")
PERSISTENT = Settings(8, "spawn", persistent_workers=True)


def run_of(epochs, tensors=2, **facts):
    """Returns a workload of this many epochs, whose small batches each have this many tensors."""
    return workload_with(epochs, 1000, batch=BatchShape(800, 800, tensors, tensors), **facts)


def limit_on(settings, workload, machine=MAC, others=()):
    """Returns the finding for a limit that these settings would exceed on this machine, or None."""
    return memory.exceeded(settings, workload, Node("", (0,), machine), None, [], others)


@pytest.mark.parametrize(
    ("settings", "platform", "by_file_system", "lost"),
    [
        (RESTARTING, "darwin", True, 8 * 30),
        (Settings(8, "forkserver"), "darwin", True, 8 * 30),
        (PERSISTENT, "darwin", True, 8),
        (RESTARTING, "linux", True, 8 * 30),
        (Settings(8, "fork"), "linux", True, 8),
        (RESTARTING, "linux", False, 0),
        (RESTARTING, "win32", True, 0),
    ],
)
def test_a_descriptor_is_lost_for_each_manager(settings, platform, by_file_system, lost):
    workload = run_of(30, shares_by_file_system=by_file_system)
    assert descriptors.sockets_left_open(settings, workload, platform) == lost


def test_workers_that_send_no_tensors_have_no_managers():
    assert limit_on(RESTARTING, run_of(30, tensors=0)) is None


def test_restarting_workers_are_ruled_out_where_the_run_would_outlast_the_limit():
    assert limit_on(RESTARTING, run_of(30)).rules_out(RESTARTING)


def test_persistent_workers_stay_within_the_limit_however_long_the_run():
    assert not limit_on(RESTARTING, run_of(30)).rules_out(PERSISTENT)
    assert limit_on(PERSISTENT, run_of(3000)) is None


def test_a_run_of_unknown_length_is_taken_to_be_long():
    assert "give --epochs" in limit_on(RESTARTING, run_of(10)).message


def test_a_script_that_is_known_to_be_short_may_restart_its_workers():
    assert limit_on(RESTARTING, run_of(10, epochs_from="train.py:9")) is None


def test_each_live_worker_takes_more_on_a_mac():
    many = Settings(30, "spawn", persistent_workers=True)
    assert limit_on(many, run_of(1, tensors=0), LINUX) is None
    assert limit_on(many, run_of(1)).code == "descriptor-limit"


def test_a_validation_loaders_open_files_count_too():
    validation = memory.footprint(Settings(4, "spawn"), run_of(40), [], "darwin")
    assert "other loaders" in limit_on(PERSISTENT, run_of(40), others=[validation]).message


def test_forked_workers_tensors_are_no_open_files_under_file_system_sharing():
    forked = Settings(8, "fork")
    assert limit_on(forked, run_of(5, tensors=60), LINUX).code == "descriptor-limit"
    assert limit_on(forked, run_of(5, tensors=60, shares_by_file_system=True), LINUX) is None


def test_a_mac_is_told_a_limit_that_it_accepts():
    assert limit_on(RESTARTING, run_of(30)).fix == "ulimit -n 10240"
