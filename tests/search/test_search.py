"""What the search tries and what it recommends, on simulated machines with seeded noise."""

import pytest
from samplers import best_seconds, true_seconds
from simulated import answer, finding_codes, loader_of, on, timed
from simulated_machine import SimulatedLoader, SimulatedMachine
from simulation import LOADS, Load

from loadertune.results import Ban, Failure, Settings, Trial

SLOW_IMPORTS = Load(cpu=0.004, read=0.26, step=0.04, batches=4000, imports=8, large_pickle=True)
FORK = ("fork",)


@pytest.mark.parametrize(
    "cores", [16, pytest.param(2, marks=pytest.mark.long), pytest.param(192, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", LOADS)
def test_the_search_comes_close_to_the_best_in_few_trials(name, cores):
    result = SimulatedMachine(SimulatedLoader(LOADS[name], cores, noise=0.02)).tune()
    assert true_seconds(LOADS[name], cores, answer(result)) <= 1.07 * best_seconds(LOADS[name], cores)
    assert len(timed(result, "search")) <= 10


def test_slow_storage_gets_many_more_workers_than_cores():
    assert answer(on(Load(cpu=0.004, read=0.16), 2).tune()).num_workers >= 32


def test_storage_that_saturates_gets_no_more_workers_than_it_can_serve():
    assert 12 <= answer(on("storage that saturates", 64).tune()).num_workers <= 24


@pytest.mark.parametrize(
    ("load", "cores"),
    [(Load(cpu=0.001, read=0.032, step=0.01), 2), (Load(cpu=0.08, step=0.01), 64)],
    ids=["waits", "computes"],
)
@pytest.mark.parametrize("busy_share", [0.99, 1])
def test_other_programs_on_every_core_do_not_end_the_search_at_one_worker(load, cores, busy_share):
    loader = loader_of(load, cores, own_settings=Settings(1, "fork"))
    result = SimulatedMachine(loader, busy_cpus=busy_share * cores).tune(remedies=False)
    assert answer(result).num_workers >= 3


def test_rows_in_memory_get_no_workers():
    assert answer(on("in memory", 64).tune()) == Settings()


@pytest.mark.parametrize(
    ("name", "needed"), [("decode, 20 ms step", 8), ("one request a batch", 20), ("ten seconds a batch", 25)]
)
def test_a_training_step_needs_only_enough_workers(name, needed):
    assert needed <= answer(on(name, 64).tune()).num_workers <= 1.5 * needed


def test_the_users_own_settings_and_the_predicted_best_come_first():
    result = on("ten seconds a batch", 64, own_settings=Settings(4, "fork")).tune()
    assert timed(result)[:2] == [Settings(4, "fork"), answer(result)]
    assert result.tuning_seconds < 120


def test_loading_that_is_hidden_already_takes_one_short_trial():
    result = on(Load(cpu=0.03, step=3, batches=200), 4, own_settings=Settings(4, "fork")).tune()
    assert answer(result) == Settings(4, "fork")
    assert result.gain is None
    assert len(result.trials) == 1
    assert sum(run.wall_seconds for run in (*result.trials, *result.calibrations)) < 5


def test_serial_starts_are_priced_as_serial_and_paid_for_once():
    machine = on(SLOW_IMPORTS, 16, ("spawn",), own_settings=Settings(4, "spawn"), epochs=10)
    bench = machine.loaders[0].bench
    result = machine.tune()
    chosen = answer(result)
    assert 7 <= chosen.num_workers <= 9
    assert chosen.persistent_workers
    assert result.gain.interleaved
    assert bench.workers_started == 1 + chosen.num_workers
    for choice in (result.recommendation, result.baseline):
        assert choice.projected_seconds == pytest.approx(bench.true_seconds(choice.settings), rel=0.05)


def test_a_given_budget_is_a_hard_limit_and_leaves_a_prediction():
    machine = on(SLOW_IMPORTS, 16, ("spawn",), epochs=10)
    result = machine.tune(budget=45)
    assert result.tuning_seconds < 45
    assert timed(result) == [Settings()]
    predicted = result.estimate_of(answer(result))
    assert predicted.predicted
    truth = machine.loaders[0].bench.true_seconds(predicted.settings)
    assert predicted.projected_seconds == pytest.approx(truth, rel=0.05)
    assert "budget-ended" in finding_codes(result)


def test_spawn_is_not_timed_to_learn_that_it_is_slow():
    result = on("short run", 2).tune()
    assert {settings.multiprocessing_context for settings in timed(result)} == {None, "fork"}


def test_another_start_method_is_searched_when_only_it_may_have_several_workers():
    chosen = answer(on("decode", 8, bans=[Ban(min_workers=2, contexts=FORK)]).tune())
    assert chosen.multiprocessing_context != "fork"
    assert chosen.num_workers >= 6


def test_a_slow_default_start_method_gives_way_on_a_short_run_and_stays_on_a_long_one():
    contexts = ("spawn", "fork")
    assert answer(on("short run", 8, contexts).tune()).multiprocessing_context == "fork"
    assert answer(on("decode", 8, contexts, epochs=30).tune()).multiprocessing_context == "spawn"


@pytest.mark.parametrize("sampler", ["structured", "tpe", "grid"])
def test_ruled_out_settings_are_never_measured(sampler):
    bans = [Ban(min_workers=7), Ban(persistent=True)]
    result = on("slow storage", 4, FORK, bans=bans).tune(sampler=sampler, budget=400, remedies=False)
    assert answer(result).num_workers == 6
    for ban in bans:
        assert not any(map(ban.covers, timed(result)))


@pytest.mark.parametrize(("gain", "pinned"), [(0.008, True), (-0.008, False), (0.0, False)])
def test_pinning_is_kept_only_where_it_wins(gain, pinned):
    result = on(Load(cpu=0.02, pin_gain=gain), 16, noise=0.01).tune()
    assert answer(result).pin_memory is pinned
    assert any(settings.pin_memory for settings in timed(result))


@pytest.mark.parametrize(("gain", "pinned"), [(-0.008, False), (0.0, True)])
def test_a_users_pinning_stays_unless_it_loses(gain, pinned):
    machine = on(Load(cpu=0.02, pin_gain=gain), 16, noise=0.01, own_settings=Settings(pin_memory=True))
    assert answer(machine.tune()).pin_memory is pinned


@pytest.mark.parametrize("asked", [False, True])
def test_out_of_order_is_searched_only_on_request(asked):
    result = on("stragglers", 4).tune(out_of_order=asked, budget=200)
    assert any(not settings.in_order for settings in timed(result)) is asked


def test_a_users_in_order_false_stays_in_the_answer():
    result = on("decode", 4, own_out_of_order=True).tune()
    assert result.recommendation.kwargs["in_order"] is False


@pytest.mark.parametrize("remedies", [False, True])
def test_no_remedies_means_keywords_only(remedies):
    result = on("short run", 4, ("forkserver",)).tune(remedies=remedies)
    assert any(settings.remedies for settings in timed(result)) is remedies


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_the_other_samplers_find_workers_and_repeat_nothing(sampler):
    result = on("decode", 4, FORK).tune(sampler=sampler, max_workers=4, budget=400, remedies=False)
    assert answer(result).num_workers == 4
    tried = timed(result, "search")
    assert len(tried) == len(set(tried))
    if sampler == "grid":
        # The grid has no workers, and 4 worker counts with 2 kinds of persistence and 3 queue depths.
        assert len(tried) == 1 + 4 * 2 * 3


def test_a_count_that_fails_is_halved_not_stepped_down_from():
    machine = on("slow storage", 16, FORK)
    loader = machine.loaders[0]

    def measure(request):
        if request.settings.num_workers > 20:
            return Trial(request.settings, failure=Failure("error", "too many connections"))
        return loader.bench.measure(request)

    loader.measure = measure
    result = machine.tune()
    assert 16 <= answer(result).num_workers <= 20
    assert sum(not trial.ok for trial in result.trials) <= 5
