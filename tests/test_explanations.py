"""What limits a loader, and the notes that apply only sometimes, on simulated trials."""

from dataclasses import replace

import pytest
from simulation import LOADS, Load, SimulatedBench

from loadertune.diagnose import bottleneck, faults, notes
from loadertune.model.settings import Settings
from loadertune.model.trial import Epoch, Trial
from loadertune.model.workload import Workload
from loadertune.search import race
from loadertune.search.choice import choose
from loadertune.search.study import Search, quiet_optuna

FOUR = Settings(4, "fork", True)
WORKLOAD = Workload("a:b", 10, 16)


def searched(load, cpus, **more):
    bench = SimulatedBench(load, cpus, noise=0, **more)
    with quiet_optuna():
        Search(bench).run()
    return bench, race.eligible(bench)


@pytest.mark.parametrize(
    ("load", "more", "limit"),
    [
        (LOADS["decode"], {}, "cpu"),
        (LOADS["slow storage"], {}, "storage"),
        (LOADS["in memory"], {}, "handover"),
        (LOADS["stragglers"], {"max_workers": 4}, "stragglers"),
        (Load(cpu=0.05, step=0.1), {}, "step"),
        (Load(cpu=0.001, wait=0.05, batches=20), {"contexts": ("spawn",)}, "start-up"),
    ],
)
def test_the_limit_is_named(load, more, limit):
    bench, estimates = searched(load, 4, **more)
    finding = bottleneck.explain(choose(estimates, bench.space), estimates, bench.trials, bench.workload, 4)
    assert finding.code == f"limited-by-{limit}"


def test_each_row_of_the_sizing_table_keeps_up_with_its_step():
    _, estimates = searched(LOADS["decode"], 16)
    rows = bottleneck.sizing(estimates)
    assert len(rows) >= 3
    for step, workers in rows:
        bench = SimulatedBench(replace(LOADS["decode"], step=step, receive=0), 16)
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
    assert [finding.code for finding in notes.side_effects(FOUR, replace(WORKLOAD, **facts))] == codes


def test_workers_that_are_fast_because_drop_last_eats_the_stream_are_ruled_out():
    workload = replace(WORKLOAD, stream=True, drop_last=True, batches_from="counted")
    trial = Trial(FOUR, epochs=(Epoch(0, 0.1, (), 12, 0.2, 0, True),))
    (finding,) = faults.findings_of([trial], workload)
    assert (finding.code, finding.rules_out(FOUR)) == ("dropped-tail", True)
