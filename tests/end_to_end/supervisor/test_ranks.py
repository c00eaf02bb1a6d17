"""Two real ranks on loopback."""

import contextlib
import json
import signal
import subprocess

import psutil
import pytest
from helpers import (
    COMMAND,
    KILL,
    ROOT,
    TORCHRUN,
    assert_nothing_is_left,
    cli,
    codes,
    environment,
    linux_only,
    tuned,
)

from loadertune.report import files

QUICK = "--contexts", "fork", "--epochs", "20", "--max-workers", "4"
BOTH = ["2 workers, fork", "1 worker, spawn"]
FORK_ONLY = ["2 workers, fork"]


def two_ranks(*arguments):
    """Runs two_ranks.py under torchrun with these arguments, and returns the JSON that it prints."""
    command = [*TORCHRUN, ROOT / "tests" / "scripts" / "two_ranks.py", *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@linux_only
def test_two_ranks_take_their_own_shares_in_step_and_the_lagging_one_is_named(tmp_path):
    done, result = tuned(tmp_path, "ranked:SlowOnRankOne", "--ranks", 2, "--batch-size", 16, *QUICK)
    assert done.stdout == result.recommendation.snippet
    assert result.workload.batches == 16
    assert [node.ranks for node in result.nodes] == [(0, 1)]
    assert result.recommendation.kwargs["num_workers"] > 1
    assert all(trial.paces[0].batches == trial.paces[1].batches for trial in result.trials)
    assert "Rank 1 lags" in done.stderr
    assert "OMP_NUM_THREADS" not in done.stderr
    assert max(len(line) for line in done.stderr.splitlines()) <= 80


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "found", "allowed"),
    [
        ("Dealt", [], BOTH),
        ("Unsplit", ["unsplit-between-ranks"], BOTH),
        ("Unequal", ["unequal-batches"], BOTH),
        ("AsksLate", ["worker-lost-rank"], FORK_ONLY),
        ("AsksInEverySample", ["worker-lost-rank"], FORK_ONLY),
        ("GuessesItsRank", ["worker-lost-rank"], FORK_ONLY),
    ],
)
def test_faults_between_ranks_are_findings(name, found, allowed):
    seen = two_ranks(f"ranked:{name}", "check_first_start_method", "2", "check_pickling", "take_reference")
    assert seen["codes"] == found
    assert seen["allowed"] == allowed


@linux_only
@pytest.mark.long
def test_a_hung_process_on_one_rank_costs_one_trial():
    hung, after = two_ranks("ranked:HangsOnRankOne", "3", "2")["trials"]
    assert "no batch came" in hung
    assert "(on rank 1)" in hung
    assert after[0] == after[1]


@contextlib.contextmanager
def searching(command, scratch):
    """Starts the command, and yields it and its descendants once it has printed two search trials."""
    arguments = [str(argument) for argument in command]
    variables = environment(TMPDIR=str(scratch))
    pipe = subprocess.PIPE
    with subprocess.Popen(arguments, env=variables, stdout=pipe, stderr=pipe, text=True) as run:
        try:
            search_lines = (line for line in run.stderr if line.lstrip().startswith("search"))
            next(search_lines)
            next(search_lines)
            yield run, psutil.Process(run.pid).children(recursive=True)
        finally:
            run.terminate()


@linux_only
@pytest.mark.long
def test_under_torchrun_a_lost_rank_ends_the_run_and_the_trials_are_kept(tmp_path, scratch):
    command = [*TORCHRUN, f"--log-dir={tmp_path}", "-m", "loadertune", "ranked:sampled", *QUICK]
    with searching([*command, "--output", tmp_path / "r.json"], scratch) as (run, family):
        ranks = psutil.Process(run.pid).children()
        rank_one = next(rank for rank in ranks if rank.environ()["RANK"] == "1")
        rank_one.kill()
        printed, said = run.communicate()
    result = files.load(tmp_path / "r.json")
    assert run.returncode == 1
    assert "Rank 1 was lost" in said
    assert printed == result.recommendation.snippet
    assert "rank-lost" in codes(result)
    assert sum(trial.purpose == "search" for trial in result.trials) >= 2
    assert_nothing_is_left(scratch, family)


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, KILL])
def test_ending_the_command_ends_every_rank(ending, scratch):
    with searching([*COMMAND, "ranked:Rows", "--ranks", 2, *QUICK], scratch) as (run, family):
        run.send_signal(ending)
        printed, _ = run.communicate()
    if ending != KILL:
        assert run.returncode == 130
        assert "loader_kwargs" in printed
    assert_nothing_is_left(scratch, family)


@linux_only
@pytest.mark.long
def test_an_error_on_one_rank_is_shown_though_the_other_waits_in_a_collective():
    done = cli("ranked:BrokenOnRankOne", "--ranks", 2, *QUICK)
    assert done.returncode == 1
    assert "On rank 1" in done.stderr
    assert "FileNotFoundError" in done.stderr
