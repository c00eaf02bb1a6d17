"""What limits a loader, and the notes that apply only sometimes, on simulated trials."""

from dataclasses import replace

import pytest
from helpers import workload_with
from simulated import on
from simulated_machine import MACHINE
from simulation import LOADS, Load, SimulatedBench

from loadertune.checks.judging import data
from loadertune.remedies.costs import BatchCost
from loadertune.results import Epoch, Settings, Trial
from loadertune.supervisor.result import bottleneck, notes
from loadertune.supervisor.result.bottleneck_facts import facts_about

FOUR = Settings(4, "fork", True)
WORKLOAD = workload_with(10, 16)


def facts_of(load, cores=4, contexts=("fork",), **options):
    """Searches this load on a simulated machine, and returns the figures about its best settings."""
    runner = on(load, cores, contexts, noise=0).search(**options).runner
    return facts_about(runner.best_timed().settings, runner)


@pytest.mark.parametrize(
    ("load", "more", "limit"),
    [
        (LOADS["decode"], {}, "cpu"),
        (LOADS["slow storage"], {}, "storage"),
        (LOADS["in memory"], {}, "handover"),
        (LOADS["stragglers"], {"max_workers": 4}, "stragglers"),
        (Load(cpu=0.05, step=0.1), {}, "step"),
        (Load(cpu=0.001, read=0.05, batches=20), {"contexts": ("spawn",)}, "start-up"),
    ],
)
def test_the_limit_is_named(load, more, limit):
    assert bottleneck.explain(facts_of(load, **more)).code == f"limited-by-{limit}"


def test_an_answer_with_a_cache_is_not_told_to_precompute_its_samples():
    facts = facts_of(LOADS["decode"])
    cached = replace(facts.chosen, settings=facts.chosen.settings.adding("sample-cache"))
    message = bottleneck.explain(replace(facts, chosen=cached)).message
    assert "a batch that is not cached yet takes" in message
    assert "precompute" not in message


def test_a_sampler_is_not_taken_for_storage():
    facts = facts_of(LOADS["slow storage"])
    facts = replace(facts, workload=facts.workload.but(shuffle_seconds=0.6 * facts.chosen.epoch_seconds))
    assert bottleneck.explain(facts).code == "limited-by-sampler"


@pytest.mark.parametrize(
    ("core_wait", "code"), [(0.2, "limited-by-cpu"), (0.0, None)], ids=["Linux", "elsewhere"]
)
def test_waiting_for_a_core_is_never_called_storage(core_wait, code):
    facts = facts_of(LOADS["decode"])
    costs = replace(facts.costs, cold=BatchCost(seconds=0.25, cpu=0.05, core_wait=core_wait))
    finding = bottleneck.explain(replace(facts, costs=costs, busy_cpus=4))
    if code is None:
        assert finding is None
    else:
        assert finding.code == code


@pytest.mark.parametrize(
    ("cpus", "busy", "codes"),
    [(2, 1, ["busy-machine"]), (2, 0.2, []), (64, 3, []), (64, 20, ["busy-machine"])],
)
def test_a_busy_machine_is_named_where_it_would_change_timings(cpus, busy, codes):
    found = notes.conditions(replace(MACHINE, cpus=cpus, busy_cpus=busy), WORKLOAD, None, None)
    assert [finding.code for finding in found] == codes


def test_each_row_of_the_sizing_table_keeps_up_with_its_step():
    rows = on("decode", 16, noise=0).tune().sizing
    assert len(rows) >= 3
    for step, workers in rows:
        bench = SimulatedBench(replace(LOADS["decode"], step=step, receive=0), 16, epochs=1)
        assert bench.true_seconds(Settings(workers, "fork", True)) <= 1.06 * bench.workload.training_seconds


@pytest.mark.parametrize(
    ("facts", "codes"),
    [
        ({"shuffled": True, "drop_last": True}, []),
        ({"shuffled": True, "seeded": True}, ["seeded-order"]),
        ({"checkpoints": True}, ["checkpoint-workers"]),
        ({"checkpoints": True, "own_settings": Settings(4, "fork")}, []),
        ({"stream": True, "drop_last": True}, ["dropped-tail"]),
    ],
)
def test_notes_appear_only_where_they_apply(facts, codes):
    assert [finding.code for finding in notes.side_effects(FOUR, WORKLOAD.but(**facts))] == codes


def test_workers_that_are_fast_because_drop_last_eats_the_stream_are_ruled_out():
    workload = WORKLOAD.but(stream=True, drop_last=True, batches_from="counted")
    trial = Trial(FOUR, epochs=(Epoch(0, 0.1, (), 12, 0.2, 0, True),))
    (finding,) = data.of_trials([trial], workload, [])
    assert finding.code == "dropped-tail"
    assert finding.rules_out(FOUR)
