"""The search's logic, on simulated machines with seeded noise."""

import pytest
from samplers import grid_of
from simulation import LOADS, Load, SimulatedBench

from loadertune.model.finding import Ban
from loadertune.model.settings import Settings
from loadertune.search import race
from loadertune.search.choice import choose
from loadertune.search.projection import estimates_of
from loadertune.search.study import Search, quiet_optuna


def answer(bench, sampler="structured"):
    with quiet_optuna():
        Search(bench, sampler).run()
    race.confirm(bench)
    return choose(race.eligible(bench), bench.space).settings


@pytest.mark.parametrize("cpus", [2, 16, 64])
@pytest.mark.parametrize("name", LOADS)
def test_it_comes_close_to_the_best_of_the_grid(name, cpus):
    bench = SimulatedBench(LOADS[name], cpus, noise=0.02)
    best = min(bench.true_seconds(s) for s in grid_of(bench) if s.multiprocessing_context in (None, "fork"))
    assert bench.true_seconds(answer(bench)) <= 1.1 * best


def test_slow_storage_gets_many_more_workers_than_cores():
    assert answer(SimulatedBench(Load(cpu=0.004, wait=0.16), cpus=2)).num_workers >= 32


def test_rows_in_memory_get_no_workers():
    assert answer(SimulatedBench(LOADS["in memory"], cpus=64)) == Settings()


def test_a_training_step_needs_only_enough_workers():
    assert 8 <= answer(SimulatedBench(LOADS["decode, 20 ms step"], cpus=64)).num_workers <= 12


def test_trials_grow_no_faster_than_the_logarithm_of_the_cores():
    for cpus in (2, 16, 64, 192):
        bench = SimulatedBench(LOADS["decode"], cpus)
        answer(bench)
        assert len(bench.trials) <= 12 + cpus.bit_length()


def test_spawn_is_not_started_to_learn_that_it_is_slow():
    bench = SimulatedBench(LOADS["short run"], cpus=2)
    answer(bench)
    assert {trial.settings.multiprocessing_context for trial in bench.trials} == {None, "fork"}


def test_another_start_method_is_searched_when_only_it_may_have_several_workers():
    bench = SimulatedBench(LOADS["decode"], cpus=8)
    bench.banned = [Ban(min_workers=2, contexts=("fork",))]
    chosen = answer(bench)
    assert chosen.multiprocessing_context != "fork"
    assert chosen.num_workers >= 6


def test_a_slow_default_start_method_gives_way_on_a_short_run_and_stays_on_a_long_one():
    contexts = ("spawn", "fork")
    assert answer(SimulatedBench(LOADS["short run"], 8, contexts=contexts)).multiprocessing_context == "fork"
    assert answer(SimulatedBench(LOADS["decode"], 8, contexts=contexts)).multiprocessing_context == "spawn"


def test_ruled_out_settings_are_never_measured():
    bench = SimulatedBench(LOADS["slow storage"], cpus=4)
    bench.banned = [Ban(min_workers=7), Ban(persistent=True)]
    assert answer(bench).num_workers == 6
    assert all(bench.allows(trial.settings) for trial in bench.trials)


@pytest.mark.parametrize(("gain", "pinned"), [(0.008, True), (-0.008, False), (0.0, False)])
def test_pinning_is_kept_only_where_it_wins(gain, pinned):
    bench = SimulatedBench(Load(cpu=0.02), cpus=16, pin_gain=gain, noise=0.01)
    assert answer(bench).pin_memory is pinned
    assert any(trial.settings.pin_memory for trial in bench.trials)


@pytest.mark.parametrize("asked", [False, True])
def test_out_of_order_is_searched_only_on_request(asked):
    bench = SimulatedBench(LOADS["stragglers"], cpus=4, out_of_order=asked)
    answer(bench)
    assert any(not trial.settings.in_order for trial in bench.trials) is asked


def test_no_remedies_means_keywords_only():
    bench = SimulatedBench(LOADS["decode"], cpus=4, contexts=("forkserver",), remedies=False)
    answer(bench)
    assert not any(trial.settings.remedies for trial in bench.trials)


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_optunas_own_samplers_find_workers_and_repeat_nothing(sampler):
    bench = SimulatedBench(LOADS["decode"], cpus=4, max_workers=4, contexts=("fork",), most_trials=30)
    assert answer(bench, sampler).num_workers == 4
    searched = [trial.settings for trial in bench.trials if trial.purpose == "search"]
    assert len(searched) == len(set(searched))


def test_a_resumed_search_measures_nothing_twice():
    whole, cut = (SimulatedBench(LOADS["decode"], cpus=16, noise=0) for _ in range(2))
    cut.most_trials = 3
    answer(cut)
    cut.most_trials = 100
    assert answer(cut) == answer(whole)
    assert [t.settings for t in cut.trials] == [t.settings for t in whole.trials]


@pytest.mark.parametrize("seed", range(5))
def test_the_race_finds_a_real_gain_and_no_gain_in_a_tie(seed):
    for challenger, real in ((Settings(2, "fork", True), True), (Settings(1, "fork", True), False)):
        bench = SimulatedBench(LOADS["decode"], cpus=2, seed=seed)
        race.race(bench, challenger)
        gain = race.gain_of(bench.trials, bench.workload, challenger)
        assert race.wins(gain, estimates_of(bench.trials, bench.workload)[Settings()]) is real
        assert [t.settings for t in bench.trials[:4]] == [challenger, Settings(), Settings(), challenger]
