"""Judging and merging what several ranks report, on made-up readings and trials."""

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
    """Returns a reading of two equal epochs. Each of `by_rank` lists the values that each worker read."""
    readings = []
    for shares in by_rank:
        samples = []
        for worker, share in enumerate(shares):
            samples += [Sample(worker, {"sample": value}) for value in share]
        epoch = EpochRead(0, samples, complete, 1.0)
        readings.append(Reading(settings, [epoch, epoch]))
    first, *peers = readings
    return replace(first, peers=peers)


def judged(reference, *readings):
    """Returns the codes of the findings about these readings of a stream, given this reference."""
    evidence = Evidence(list(readings), [reference], split=Split())
    return [finding.code for finding in data.findings_of(evidence, STREAM)]


@pytest.mark.parametrize("complete", [True, False])
def test_shares_may_move_between_ranks_but_not_overlap(complete):
    halves = reading(Settings(), [range(0, 400, 2)], [range(1, 400, 2)], complete=complete)
    dealt = [[range(0, 400, 4), range(1, 400, 4)], [range(2, 400, 4), range(3, 400, 4)]]
    assert judged(halves, reading(Settings(2, "fork"), *dealt, complete=complete)) == []
    whole = [range(400)], [range(399, -1, -1)]
    assert judged(reading(Settings(), *whole, complete=complete)) == ["unsplit-between-ranks"]
    assert judged(halves, reading(Settings(1, "spawn"), *whole, complete=complete)) == ["worker-lost-rank"]


def test_naturally_equal_samples_and_padding_are_no_overlap():
    assert judged(reading(Settings(), [[0, 1, 2] * 50], [[2, 1, 0] * 50])) == []
    assert judged(reading(Settings(), [range(200)], [[*range(200, 397), 0, 1, 2]])) == []


def test_ranks_that_differ_only_in_their_noise_are_not_split():
    def reading_on(rank):
        """Returns two epochs with the same labels on every rank, and images that are never the same."""
        epochs = []
        for epoch in (0, 1):
            samples = []
            for index in range(400):
                fields = {"label": index * index % 17, "image": hash((rank, epoch, index))}
                samples.append(Sample(0, fields))
            epochs.append(EpochRead(0, samples, True, 1.0))
        return Reading(Settings(), epochs)

    reference = replace(reading_on(0), peers=[reading_on(1)])
    (finding,) = data.findings_of(Evidence([], [reference]), STREAM)
    assert finding.code == "unsplit-between-ranks"
    assert "agree in `label`" in finding.message


def test_the_failure_of_a_rank_is_reported_and_not_the_hang_of_one_that_waited_for_it():
    waited = Failure("hang", "no batch came")
    failed = Failure("error", "KeyError", "Traceback")
    merged = merging.answer([waited, Reading(Settings(), failure=failed, measurements={"check": ["file"]})])
    assert merged.failure.message == "KeyError (on rank 1)"
    assert merged.measurements == {"check": ["file"]}


def test_a_worker_count_that_unbalances_the_ranks_is_ruled_out():
    def trial(workers, *counts):
        paces = tuple(RankTiming(count, True, 1, 0) for count in counts)
        return Trial(Settings(workers, "fork"), epochs=(Epoch(0, 0, (), 1, 1, 0, True),), paces=paces)

    (finding,) = data.of_trials([trial(0, 9, 9), trial(2, 10, 10), trial(4, 12, 11)], workload_with(), [])
    assert not finding.rules_out(Settings(2, "fork"))
    assert finding.rules_out(Settings(4, "fork"))
    (finding,) = data.of_trials([trial(4, 12, 11), trial(0, 9, 8)], workload_with(), [])
    assert finding.bans == ()


def test_a_nodes_shared_memory_is_divided_between_its_ranks():
    machine = replace(files.load(FIXTURES / "result-1.json").machine, shared_memory_free=1 << 30)
    workload = workload_with(1, 100, batch=BatchShape(50 << 20, 50 << 20, 1), ranks=4)
    with_one_rank = Node("gpu7", (0,), machine)
    with_three_ranks = Node("gpu7", (1, 2, 3), machine)
    assert memory.exceeded(Settings(2, "fork"), workload, with_one_rank, None, []) is None
    finding = memory.exceeded(Settings(2, "fork"), workload, with_three_ranks, None, [])
    assert finding.code == "shared-memory-limit"
    assert "for 3 ranks on gpu7" in finding.message


def test_a_result_from_two_nodes_still_reads_and_names_the_one_that_lags():
    result = files.load(FIXTURES / "result-1-two-nodes.json")
    finding = notes.lagging_rank(
        list(result.trials),
        result.recommendation.settings,
        result.nodes,
        result.workload,
    )
    assert [node.ranks for node in result.nodes] == [(0,), (1,)]
    assert finding.message.startswith("Node 1")
