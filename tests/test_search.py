"""The search's logic, on simulated machines with seeded noise."""

from dataclasses import replace

import pytest
from replay import answer, runner_on, searched
from samplers import best_seconds, coverage, true_seconds
from simulation import LOADS, Load, SimulatedBench

from loadertune.results import Ban, Failure, Finding, Settings, Trial
from loadertune.search import race
from loadertune.search.budget import Budget
from loadertune.search.gain import gain_of, wins

SLOW_IMPORTS = Load(cpu=0.004, read=0.26, step=0.04, batches=4000, imports=8, large_pickle=True)


def on(load, cores, bans=(), own=None, seed=0, noise=0.02, epochs=3, **more):
    bench = SimulatedBench(LOADS.get(load, load), cores, seed, noise, epochs)
    bench.workload = bench.workload.but(own_settings=own)
    return runner_on(bench, known=(Finding("error", "", bans=tuple(bans)),), **more)


def timed(runner):
    return [trial.settings for trial in runner.log.trials]


@pytest.mark.parametrize(
    "cores", [16, pytest.param(2, marks=pytest.mark.long), pytest.param(192, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", LOADS)
def test_it_comes_close_to_the_best_in_few_trials(name, cores):
    load, runner = LOADS[name], on(name, cores)
    assert true_seconds(load, cores, answer(runner)[0]) <= 1.07 * best_seconds(load, cores)
    assert sum(trial.purpose == "search" for trial in runner.log.trials) <= 10


def test_slow_storage_gets_many_more_workers_than_cores():
    assert searched(on(Load(cpu=0.004, read=0.16), 2)).num_workers >= 32


def test_storage_that_saturates_gets_no_more_workers_than_it_can_serve():
    assert 12 <= searched(on("storage that saturates", 64)).num_workers <= 24


@pytest.mark.parametrize(
    ("load", "cores"),
    [(Load(cpu=0.001, read=0.032, step=0.01), 2), (Load(cpu=0.08, step=0.01), 64)],
    ids=["waits", "computes"],
)
@pytest.mark.parametrize("busy_share", [0.99, 1])
def test_other_programs_on_every_core_do_not_end_the_search_at_one_worker(load, cores, busy_share):
    runner = on(load, cores, own=Settings(1, "fork"), remedies=False)
    runner.bench.busy_cpus = lambda: busy_share * cores
    assert searched(runner).num_workers >= 3


def test_rows_in_memory_get_no_workers():
    assert searched(on("in memory", 64)) == Settings()


@pytest.mark.parametrize(
    ("name", "needed"), [("decode, 20 ms step", 8), ("one request a batch", 20), ("ten seconds a batch", 25)]
)
def test_a_training_step_needs_only_enough_workers(name, needed):
    assert needed <= searched(on(name, 64)).num_workers <= 1.5 * needed


def test_the_users_own_settings_and_the_predicted_best_come_first():
    runner = on("ten seconds a batch", 64, own=Settings(4, "fork"))
    chosen = searched(runner)
    assert timed(runner)[:2] == [Settings(4, "fork"), chosen]
    assert runner.budget.spent < 120


def test_loading_that_is_hidden_already_takes_one_short_trial():
    runner = on(Load(cpu=0.03, step=3, batches=200), 4, own=Settings(4, "fork"))
    assert answer(runner) == (Settings(4, "fork"), None)
    assert (len(runner.log.trials), runner.budget.spent < 5) == (1, True)


def test_serial_starts_are_priced_as_serial_and_paid_for_once():
    runner = on(SLOW_IMPORTS, 16, own=Settings(4, "spawn"), epochs=10, contexts=("spawn",))
    chosen, gain = answer(runner)
    assert (7 <= chosen.num_workers <= 9, chosen.persistent_workers, gain.interleaved) == (True, True, True)
    assert runner.bench.workers_started == 1 + chosen.num_workers
    for settings in (chosen, Settings(4, "spawn")):
        assert runner.forecast.estimate(settings).projected_seconds == pytest.approx(
            runner.bench.true_seconds(settings), rel=0.05
        )


def test_a_given_budget_is_a_hard_limit_and_leaves_a_prediction():
    runner = on(SLOW_IMPORTS, 16, budget=30, epochs=10, contexts=("spawn",))
    answer(runner)
    assert (runner.budget.spent < 30, timed(runner)) == (True, [Settings()])
    predicted = runner.forecast.estimate(Settings(8, "spawn", True))
    assert predicted.predicted
    assert predicted.projected_seconds == pytest.approx(
        runner.bench.true_seconds(predicted.settings), rel=0.05
    )


@pytest.mark.parametrize(("run", "seconds"), [(100, 60), (2000, 100), (10**6, 600)])
def test_auto_extends_to_a_twentieth_of_the_run_or_ten_minutes(run, seconds):
    said = []
    budget = Budget(60, True, lambda *arguments: said.append(arguments), clock=lambda: 0.0)
    budget.begin()
    budget.limit_by(run)
    budget.make_room(30, "fit")
    budget.make_room(1000, "confirm")
    assert (budget.deadline(), said) == (seconds, [(seconds, "confirm")] * (seconds > 60))


def test_spawn_is_not_started_to_learn_that_it_is_slow():
    runner = on("short run", 2)
    searched(runner)
    assert {settings.multiprocessing_context for settings in timed(runner)} == {None, "fork"}


def test_another_start_method_is_searched_when_only_it_may_have_several_workers():
    chosen = searched(on("decode", 8, bans=[Ban(min_workers=2, contexts=("fork",))]))
    assert chosen.multiprocessing_context != "fork"
    assert chosen.num_workers >= 6


def test_a_slow_default_start_method_gives_way_on_a_short_run_and_stays_on_a_long_one():
    contexts = ("spawn", "fork")
    assert searched(on("short run", 8, contexts=contexts)).multiprocessing_context == "fork"
    assert searched(on("decode", 8, epochs=30, contexts=contexts)).multiprocessing_context == "spawn"


def test_ruled_out_settings_are_never_measured():
    runner = on("slow storage", 4, bans=[Ban(min_workers=7), Ban(persistent=True)])
    assert searched(runner).num_workers == 6
    assert all(map(runner.constraints.allows, timed(runner)))


@pytest.mark.parametrize(("gain", "pinned"), [(0.008, True), (-0.008, False), (0.0, False)])
def test_pinning_is_kept_only_where_it_wins(gain, pinned):
    runner = on(Load(cpu=0.02, pin_gain=gain), 16, noise=0.01, can_pin=True)
    assert searched(runner).pin_memory is pinned
    assert any(settings.pin_memory for settings in timed(runner))


@pytest.mark.parametrize(("gain", "pinned"), [(-0.008, False), (0.0, True)])
def test_a_users_pinning_stays_unless_it_loses(gain, pinned):
    runner = on(Load(cpu=0.02, pin_gain=gain), 16, noise=0.01, can_pin=True, pins_now=True)
    assert searched(runner).pin_memory is pinned


@pytest.mark.parametrize("asked", [False, True])
def test_out_of_order_is_searched_only_on_request(asked):
    runner = on("stragglers", 4, out_of_order=asked, budget=200)
    searched(runner)
    assert any(not settings.in_order for settings in timed(runner)) is asked


def test_a_users_in_order_false_stays_in_the_answer():
    runner = on("decode", 4)
    runner.log.workload = runner.log.workload.but(own_out_of_order=True)
    assert searched(runner).keywords["in_order"] is False


def test_no_remedies_means_keywords_only():
    runner = on("decode", 4, contexts=("forkserver",), remedies=False)
    searched(runner)
    assert not any(settings.remedies for settings in timed(runner))


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_optunas_own_samplers_find_workers_and_repeat_nothing(sampler):
    runner = on("decode", 4, max_workers=4, contexts=("fork",), budget=400)
    assert searched(runner, sampler).num_workers == 4
    tried = [trial.settings for trial in runner.log.trials if trial.purpose == "search"]
    assert len(tried) == len(set(tried))
    assert sampler == "tpe" or len(tried) == 1 + 4 * 2 * 3


def test_a_resumed_search_measures_nothing_twice():
    first, second = on("decode", 16, noise=0), on("decode", 16, noise=0)
    chosen = searched(first)
    for trial in first.log.trials:
        second.log.add_trial(trial)
    assert (searched(second), second.log.trials) == (chosen, first.log.trials)


@pytest.mark.parametrize(("workers", "fewest", "most"), [(2, 20, 20), (1, 0, 2)])
def test_the_race_finds_a_real_gain_and_seldom_one_in_a_tie(workers, fewest, most):
    challenger, won = Settings(workers, "fork", True), 0
    for seed in range(20):
        runner = on("decode", 2, seed=seed, noise=0.04)
        for settings in (Settings(), challenger):
            runner.measure(settings, "search")
        race.race(runner, challenger)
        won += wins(
            gain_of(runner.log.trials, runner.forecast, challenger), runner.forecast.estimate(Settings())
        )
        assert timed(runner)[2:6] == [challenger, Settings(), Settings(), challenger]
    assert fewest <= won <= most


@pytest.mark.parametrize("noise", [0.04, pytest.param(0.15, marks=pytest.mark.long)])
def test_the_interval_holds_the_true_gain_about_nine_times_in_ten(noise):
    held = coverage(replace(LOADS["decode"], batches=400), 4, noise, seeds=80)
    assert len(held) > 70
    assert 0.83 <= sum(held) / len(held) <= 0.98


def test_a_count_that_fails_is_halved_not_stepped_down_from():
    runner = on("slow storage", 16, contexts=("fork",))
    measure = runner.bench.measure
    runner.bench.measure = lambda request, waits: (
        Trial(request.settings, failure=Failure("error", "too many connections"))
        if request.settings.num_workers > 20
        else measure(request, waits)
    )
    assert 16 <= searched(runner).num_workers <= 20
    assert len(runner.log.failed) <= 5


@pytest.mark.parametrize(
    "settings", [Settings(4, "fork", remedies=("reseed",)), Settings(4, "fork", in_order=False)], ids=str
)
def test_what_the_options_do_not_ask_for_is_not_eligible(settings):
    assert on("decode", 4, remedies=True, out_of_order=True).constraints.allows(settings)
    assert not on("decode", 4, remedies=False, out_of_order=False).constraints.allows(settings)
