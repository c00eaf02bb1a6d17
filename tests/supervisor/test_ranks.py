"""The judging of made-up ranks."""

from dataclasses import replace

import pytest
from helpers import (
    FIXTURES,
    workload_with,
)

from loadertune.checks.judging import data, memory
from loadertune.protocol.reading import EpochRead, Evidence, Reading, Sample
from loadertune.protocol.split import Split
from loadertune.report import files
from loadertune.results import BatchShape, Epoch, Failure, Node, Settings, Trial
from loadertune.results.trial import RankTiming
from loadertune.supervisor.processes.ranks import merging
from loadertune.supervisor.result import notes

STREAM = workload_with(2, 10, batch_size=8, stream=True, ranks=2)


def reading(settings, *by_rank, complete=True):
    """Each of `by_rank` has a list of values for each worker."""

    def of(shares):
        samples = [Sample(worker, {"sample": v}) for worker, share in enumerate(shares) for v in share]
        return Reading(settings, [EpochRead(0, samples, complete, 1.0)] * 2)

    first, *peers = map(of, by_rank)
    return replace(first, peers=peers)


def judged(reference, *readings):
    return [f.code for f in data.findings_of(Evidence(list(readings), [reference], split=Split()), STREAM)]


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
