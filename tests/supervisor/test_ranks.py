"""Two real ranks on loopback, and the judging of made-up ones."""

import contextlib
import json
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
from helpers import (
    COMMAND,
    FIXTURES,
    KILL,
    ROOT,
    assert_nothing_is_left,
    cli,
    codes,
    environment,
    linux_only,
    tuned,
    workload_with,
)

from loadertune.checks.judging import data, memory
from loadertune.protocol.reading import EpochRead, Evidence, Reading, Sample
from loadertune.report import files
from loadertune.results import BatchShape, Epoch, Failure, Node, Settings, Trial
from loadertune.results.trial import RankTiming
from loadertune.supervisor.processes.ranks import merging
from loadertune.supervisor.result import notes

TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
QUICK = "--contexts", "fork", "--epochs", "20", "--max-workers", "4"
BOTH, FORK_ONLY = ["2 workers, fork", "1 worker, spawn"], ["2 workers, fork"]
STREAM = workload_with(2, 10, batch_size=8, stream=True, ranks=2)


def two_ranks(*arguments):
    command = [*TORCHRUN, ROOT / "tests" / "scripts" / "two_ranks.py", *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@linux_only
def test_two_ranks_take_their_own_shares_in_step_and_the_lagging_one_is_named(tmp_path):
    done, result = tuned(tmp_path, "ranked:SlowOnRankOne", "--ranks", 2, "--batch-size", 16, *QUICK)
    assert done.stdout == result.recommendation.snippet
    assert (result.workload.batches, [node.ranks for node in result.nodes]) == (16, [(0, 1)])
    assert result.recommendation.kwargs["num_workers"] > 1
    assert all(trial.paces[0].batches == trial.paces[1].batches for trial in result.trials)
    assert "Rank 1 lags" in done.stderr
    assert ("OMP_NUM_THREADS" in done.stderr, max(map(len, done.stderr.splitlines())) <= 80) == (False, True)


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
    assert (seen["codes"], seen["allowed"]) == (found, allowed)


@linux_only
@pytest.mark.long
def test_a_hung_process_on_one_rank_costs_one_trial():
    hung, after = two_ranks("ranked:HangsOnRankOne", "3", "2")["trials"]
    assert ("no batch came" in hung, "(on rank 1)" in hung, after[0] == after[1]) == (True, True, True)


@contextlib.contextmanager
def searching(command, scratch):
    pipe, variables = subprocess.PIPE, environment(TMPDIR=str(scratch))
    with subprocess.Popen(list(map(str, command)), env=variables, stdout=pipe, stderr=pipe, text=True) as run:
        try:
            searched = (line for line in run.stderr if line.lstrip().startswith("search"))
            next(searched), next(searched)
            yield run, psutil.Process(run.pid).children(recursive=True)
        finally:
            run.terminate()


@linux_only
@pytest.mark.long
def test_under_torchrun_a_lost_rank_ends_the_run_and_the_trials_are_kept(tmp_path, scratch):
    command = [*TORCHRUN, f"--log-dir={tmp_path}", "-m", "loadertune", "ranked:sampled", *QUICK]
    with searching([*command, "--output", tmp_path / "r.json"], scratch) as (run, family):
        next(rank for rank in psutil.Process(run.pid).children() if rank.environ()["RANK"] == "1").kill()
        printed, said = run.communicate()
    result = files.load(tmp_path / "r.json")
    assert (run.returncode, "Rank 1 was lost" in said, printed) == (1, True, result.recommendation.snippet)
    assert ("rank-lost" in codes(result), sum(t.purpose == "search" for t in result.trials) >= 2) == (
        True,
        True,
    )
    assert_nothing_is_left(scratch, family)


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, KILL])
def test_ending_the_command_ends_every_rank(ending, scratch):
    with searching([*COMMAND, "ranked:Rows", "--ranks", 2, *QUICK], scratch) as (run, family):
        run.send_signal(ending)
        printed, _ = run.communicate()
    assert ending == KILL or (run.returncode, "loader_kwargs" in printed) == (130, True)
    assert_nothing_is_left(scratch, family)


def reading(settings, *by_rank, complete=True):
    """Each of `by_rank` has a list of values for each worker."""

    def of(shares):
        samples = [Sample(worker, {"sample": v}) for worker, share in enumerate(shares) for v in share]
        return Reading(settings, [EpochRead(0, samples, complete, 1.0)] * 2)

    first, *peers = map(of, by_rank)
    return replace(first, peers=peers)


def judged(reference, *readings):
    return [f.code for f in data.findings_of(Evidence(list(readings), [reference]), STREAM)]


@pytest.mark.parametrize("complete", [True, False])
def test_shares_may_move_between_ranks_but_not_overlap(complete):
    halves = reading(Settings(), [range(0, 400, 2)], [range(1, 400, 2)], complete=complete)
    dealt = ([range(first + worker, 400, 4) for worker in (0, 1)] for first in (0, 2))
    assert judged(halves, reading(Settings(2, "fork"), *dealt, complete=complete)) == []
    whole = [range(400)], [range(399, -1, -1)]
    assert judged(reading(Settings(), *whole, complete=complete)) == ["unsplit-between-ranks"]
    assert judged(halves, reading(Settings(1, "spawn"), *whole, complete=complete)) == ["worker-lost-rank"]


def test_naturally_equal_samples_and_padding_are_no_overlap():
    assert judged(reading(Settings(), [[0, 1, 2] * 50], [[2, 1, 0] * 50])) == []
    assert judged(reading(Settings(), [range(200)], [[*range(200, 397), 0, 1, 2]])) == []


def test_ranks_that_differ_only_in_their_noise_are_not_split():
    def rank(number):
        def seen(epoch):
            values = (
                {"label": index * index % 17, "image": hash((number, epoch, index))} for index in range(400)
            )
            return EpochRead(0, [Sample(0, value) for value in values], True, 1.0)

        return Reading(Settings(), [seen(0), seen(1)])

    (finding,) = data.findings_of(Evidence([], [replace(rank(0), peers=[rank(1)])]), STREAM)
    assert (finding.code, "agree in `label`" in finding.message) == ("unsplit-between-ranks", True)


def test_the_rank_that_failed_speaks_for_those_that_waited_for_it():
    waited, failed = Failure("hang", "no batch came"), Failure("error", "KeyError", "Traceback")
    merged = merging.answer([waited, Reading(Settings(), failure=failed, measurements={"check": ["file"]})])
    assert (merged.failure.message, merged.measurements) == ("KeyError (on rank 1)", {"check": ["file"]})


@linux_only
@pytest.mark.long
def test_an_error_on_one_rank_is_shown_though_the_other_waits_in_a_collective():
    done = cli("ranked:BrokenOnRankOne", "--ranks", 2, *QUICK)
    assert (done.returncode, "On rank 1" in done.stderr, "FileNotFoundError" in done.stderr) == (
        1,
        True,
        True,
    )


def test_a_worker_count_that_unbalances_the_ranks_is_ruled_out():
    def trial(workers, *counts):
        paces = tuple(RankTiming(count, True, 1, 0) for count in counts)
        return Trial(Settings(workers, "fork"), epochs=(Epoch(0, 0, (), 1, 1, 0, True),), paces=paces)

    (finding,) = data.of_trials([trial(0, 9, 9), trial(2, 10, 10), trial(4, 12, 11)], workload_with(), [])
    assert [finding.rules_out(Settings(n, "fork")) for n in (2, 4)] == [False, True]
    (finding,) = data.of_trials([trial(4, 12, 11), trial(0, 9, 8)], workload_with(), [])
    assert finding.bans == ()


def test_a_nodes_shared_memory_is_divided_between_its_ranks():
    machine = replace(files.load(FIXTURES / "result-1.json").machine, shared_memory_free=1 << 30)
    workload = workload_with(1, 100, batch=BatchShape(50 << 20, 50 << 20, 1), ranks=4)
    found = [
        memory.exceeded(Settings(2, "fork"), workload, Node("gpu7", r, machine), None, [])
        for r in ((0,), (1, 2, 3))
    ]
    assert found[0] is None
    assert (found[1].code, "for 3 ranks on gpu7" in found[1].message) == ("shared-memory-limit", True)


def test_a_result_from_two_nodes_still_reads_and_names_the_one_that_lags():
    result = files.load(FIXTURES / "result-1-two-nodes.json")
    finding = notes.lagging_rank(
        list(result.trials),
        result.recommendation.settings,
        result.nodes,
        result.workload,
    )
    assert ([node.ranks for node in result.nodes], finding.message[:6]) == ([(0,), (1,)], "Node 1")
