"""Tests `loadertune run` on scripts that do not train, and on scripts in which only some ranks load data.

The scripts are the jobs in tests/scripts/jobs.py.
"""

import select
import shutil
import socket
import subprocess

import pytest
from helpers import ROOT, TORCHRUN, cli, contents, environment, first_run, linux_only, tuned

from loadertune.report import files

pytestmark = linux_only
QUICK = "--max-workers", "4", "--contexts", "fork"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Makes a copy of the test scripts the current folder, and asserts afterwards that it is unchanged."""
    project = shutil.copytree(ROOT / "tests" / "scripts", tmp_path / "project")
    monkeypatch.chdir(project)
    before = contents(project)
    yield project
    assert contents(project) == before


def on_two_ranks(job, *options):
    """Runs `loadertune run` on the named job under torchrun with two ranks, and returns the process."""
    command = [*TORCHRUN, "-m", "loadertune", "run", *QUICK, *options, "jobs.py", job]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def test_a_job_is_stopped_before_it_sends_a_result():
    with socket.create_server(("127.0.0.1", 0)) as server:
        found = first_run("jobs.py", arguments=("uploads", str(server.getsockname()[1])))
        connections, _, _ = select.select([server], [], [], 0)
        assert connections == []
    assert "stopped-early" in [finding.code for finding in found.training.findings]


@pytest.mark.long
def test_a_script_that_trains_after_a_cut_pass_is_run_again_with_that_pass_whole():
    found = first_run("jobs.py", arguments=("statistics_first",))
    assert found.needs_whole_passes
    assert found.training.learns
    assert found.training.batches == 100


@pytest.mark.long
def test_each_loader_of_a_job_is_tuned_for_one_pass_on_its_real_steps(tmp_path):
    done, result = tuned(tmp_path, "run", *QUICK, "jobs.py", "two_splits")
    loaders = [result, *result.other_loaders]
    assert [loader.workload.samples for loader in loaders] == [3200, 1600]
    for loader in loaders:
        assert loader.workload.epochs == 1
        assert loader.recommendation.settings.num_workers > 1
        assert loader.gain.real_steps
    assert "validation" not in done.stderr


@pytest.mark.long
def test_a_loader_that_is_built_every_fifty_steps_is_reached_again_and_tuned(tmp_path):
    _, result = tuned(tmp_path, "run", *QUICK, "jobs.py", "validates_within_epochs")
    (validation,) = result.other_loaders
    assert validation.workload.epochs == 20
    assert validation.recommendation.settings.num_workers > 1
    assert validation.gain.real_steps


@pytest.mark.long
def test_a_job_can_be_checked():
    assert cli("check", "jobs.py", "two_splits").returncode == 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "plans"),
    [
        ("lightning-predict", [(1, 500)]),
        ("lightning-test", [(1, 250)]),
        ("lightning-fit", [(4, 500), (12, 10)]),
        ("lightning-rarely", [(4, 500), (2, 100)]),
        ("trainer-predict", [(1, 500)]),
        ("trainer-steps", [(4, 100), (20, None)]),
        ("accumulates_with_accelerate", [(8, 100), (20, None)]),
    ],
)
def test_a_frameworks_passes_are_counted(job, plans):
    found = first_run("jobs.py", arguments=(job,), is_checked=True)
    assert [(loader.passes, loader.batches) for loader in found.tuned] == plans


@pytest.mark.long
@pytest.mark.parametrize("job", ["lightning-predict", "trainer-predict"])
def test_a_frameworks_prediction_is_tuned(job, tmp_path):
    _, result = tuned(tmp_path, "run", *QUICK, "jobs.py", job)
    assert result.recommendation.settings.num_workers > 1
    assert result.gain.real_steps


@pytest.mark.long
def test_ranks_that_exchange_their_results_are_tuned_together(tmp_path):
    done = on_two_ranks("gathers", "--output", str(tmp_path / "result.json"))
    assert done.returncode == 0, done.stderr
    workload = files.load(tmp_path / "result.json").workload
    assert workload.epochs == 1
    assert workload.batches == 500


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("dispatches", "dispatch_batches=False"),
        ("trainer-stream", "dispatch_batches=False"),
        ("broadcasts", "only some of them read its DataLoader"),
        ("embeds_on_one_rank", "only some of them read its DataLoader"),
    ],
)
def test_a_script_that_loads_on_one_rank_is_refused_with_the_reason(job, words):
    done = on_two_ranks(job)
    said = " ".join(done.stderr.split())
    assert words in said
