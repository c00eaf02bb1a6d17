"""Tests the race on a script's real steps, where those disagree with the search's simulated step.

That simulated step is the stand-in. The favourite is what the search would recommend, the guess is two
persistent workers, and a rival is any other settings that race. The machines are simulated, with seeded
timings.
"""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
from simulated import answer, finding_codes, loader_of, on, requests_of
from simulated_machine import SimulatedMachine, SimulatedProcess
from simulation import Load

from loadertune.protocol.messages import Feed
from loadertune.report import limit, verdict
from loadertune.results import Ban, Failure, Finding, Settings
from loadertune.script import real_steps

FORK = ("fork",)
GUESS = Settings(2, "fork", persistent_workers=True)
ONE_IS_ENOUGH = Load(cpu=0.006, step=0.01, batches=100)
FOUR_ARE_ENOUGH = Load(cpu=0.033, step=0.01, batches=100)
# The stand-in says that handing a batch over costs as much as making it.
WORKERS_GAIN_NOTHING = Load(cpu=0.004, receive=0.0045, step=0.01, batches=100)


def script(load, milliseconds, step=None, cores=16, seed=0, noise=0.03, **facts):
    """Return a simulated machine with a script whose real steps differ from what `load` predicts.

    `milliseconds` maps a worker count to the time of one real batch, and any other count takes the longest of
    those. `step` is the real step's seconds, if it differs from the simulated one.
    """
    machine = on(load, cores, FORK, seed=seed, noise=noise, epochs=60, **facts)
    loader = machine.loaders[0]
    slowest = max(milliseconds.values())
    loader.real_batch_seconds = lambda settings: milliseconds.get(settings.num_workers, slowest) / 1000
    if step:
        loader.real_step_seconds = lambda: step
    return machine


def counts_fed(machine):
    """Return the worker count of each turn in which the script's real steps were fed, in order."""
    return [request.settings.num_workers for request in requests_of(machine, Feed)]


def test_the_guess_wins_where_the_search_favours_too_few_workers():
    result = script(ONE_IS_ENOUGH, {0: 16, 1: 11, 2: 8}).run()
    assert answer(result) == GUESS
    assert result.gain.ratio == pytest.approx(2, rel=0.1)


def test_the_guess_wins_where_the_search_sees_no_gain_at_all():
    result = script(WORKERS_GAIN_NOTHING, {0: 14, 2: 10}).run()
    assert answer(result) == GUESS
    assert result.gain.real_steps
    assert result.data_check == "passed"


def test_the_guess_wins_where_the_favourite_loses():
    assert answer(script(ONE_IS_ENOUGH, {0: 16, 1: 18, 2: 12}).run()) == GUESS


def test_a_guess_that_gains_nothing_leaves_no_note():
    machine = script(WORKERS_GAIN_NOTHING, {0: 14, 2: 16})
    result = machine.run()
    assert 2 in counts_fed(machine)
    assert verdict.verdict_of(result).kind == "Limited by loading"
    assert "lost-on-real-steps" not in finding_codes(result)
    assert "gain-projected" not in finding_codes(result)


def test_a_tie_keeps_the_favourite():
    assert answer(script(ONE_IS_ENOUGH, {0: 16, 1: 10, 2: 10}, noise=0.01).run()).num_workers == 1


def test_more_workers_win_where_the_real_step_is_shorter():
    result = script(FOUR_ARE_ENOUGH, {0: 38, 4: 8.5, 8: 5}, step=0.005).run()
    assert answer(result).num_workers == 8


def test_fewer_workers_win_where_they_take_the_steps_cores():
    own = Settings(2, "fork", persistent_workers=True)
    load = Load(cpu=0.015, step=0.01, batches=100)
    result = script(load, {1: 16, 2: 20}, cores=2, step_cores=1.0, own_settings=own).run()
    assert answer(result).num_workers == 1


@pytest.mark.parametrize("ban", [Ban(min_workers=2), Ban(persistent=True)], ids=["workers", "persistence"])
def test_a_rival_is_never_one_that_is_ruled_out(ban):
    machine = script(ONE_IS_ENOUGH, {0: 16, 1: 11, 2: 8}, bans=[ban])
    machine.run()
    assert not any(ban.covers(request.settings) for request in requests_of(machine, Feed))


def test_a_guess_that_changes_the_data_does_not_race():
    machine = script(WORKERS_GAIN_NOTHING, {0: 14, 2: 10})
    machine.loaders[0].changes_the_data = lambda settings: settings.num_workers > 0
    assert answer(machine.run()) == Settings()


@pytest.mark.parametrize(
    "load", [Load(cpu=0.01, step=3.0, batches=100), "in memory"], ids=["hidden", "hopeless"]
)
def test_the_script_is_not_started_again_where_nothing_could_win(load):
    machine = on(load, 16, FORK)
    machine.run()
    assert counts_fed(machine) == []


def test_a_rival_that_is_far_behind_takes_only_two_turns():
    machine = script(ONE_IS_ENOUGH, {0: 16, 1: 10, 2: 15})
    machine.run()
    assert counts_fed(machine).count(2) == 2


def test_rivals_give_way_where_the_script_has_few_steps():
    machine = script(ONE_IS_ENOUGH, {0: 16, 1: 10, 2: 10})
    assert machine.run(real_steps=60).gain.real_steps
    assert 2 not in counts_fed(machine)


@pytest.mark.parametrize(("failing", "winning"), [(1, 2), (2, 1)])
def test_the_others_race_again_if_one_contender_fails(failing, winning):
    machine = script(ONE_IS_ENOUGH, {0: 16, 1: 10, 2: 10})
    loader = machine.loaders[0]
    feed = loader.feed
    died = Failure("worker-died", "a worker was killed")

    def feed_or_die(request):
        if request.settings.num_workers == failing:
            return died
        return feed(request)

    loader.feed = feed_or_die
    result = machine.run()
    assert answer(result).num_workers == winning
    assert result.gain.real_steps


def test_own_settings_that_change_the_data_are_compared_on_real_steps_too():
    own = Settings(1, "fork")
    machine = script(FOUR_ARE_ENOUGH, {1: 33, 4: 20}, own_settings=own)
    repeats = Finding("repeated-epoch", "Epochs repeat.", bans=(Ban(persistent=False),))
    machine.loaders[0].findings = (repeats,)
    result = machine.run()
    assert answer(result).persistent_workers
    assert result.gain.real_steps


def test_a_shared_line_counts_what_a_rival_costs_its_other_loaders():
    training = script(ONE_IS_ENOUGH, {0: 16, 1: 10, 2: 9}).loaders[0]
    validation = loader_of(Load(cpu=0.001, read=0.1, batches=100), 16, epochs=60)
    result = SimulatedMachine(training, validation, contexts=FORK).run((1, 1))
    assert answer(result).num_workers > 2


def test_a_favourite_that_changes_the_training_process_is_fed_in_a_process_of_its_own(monkeypatch):
    kept_memory = Settings(remedies=("kept-memory",))
    monkeypatch.setattr(real_steps, "favourite_of", lambda line: kept_memory)
    fed_by = defaultdict(set)
    ask = SimulatedProcess.ask

    def note_each_turn(process, request, *arguments):
        if isinstance(request, Feed):
            fed_by[process].add(request.settings)
        return ask(process, request, *arguments)

    monkeypatch.setattr(SimulatedProcess, "ask", note_each_turn)
    result = script(WORKERS_GAIN_NOTHING, {0: 14, 2: 10}).run()
    assert sorted(fed_by.values(), key=len) == [{kept_memory}, {Settings(), GUESS}]
    assert answer(result) == GUESS


def test_every_figure_rests_on_the_real_step():
    result = script(ONE_IS_ENOUGH, {0: 26, 1: 20.2, 2: 20.2}, step=0.02, noise=0.005).run()
    assert result.workload.step_seconds == pytest.approx(0.02, rel=0.02)
    assert result.workload.step_batches > 100
    assert "Loading costs 23% of the training time now" in limit.limit_of(result)
    assert "limited-by-step" in finding_codes(result)


def test_a_step_that_the_first_run_overstated_does_not_cap_the_gain():
    load = replace(ONE_IS_ENOUGH, batches=1000)
    machine = script(load, {0: 10, 1: 6, 2: 4}, step=0.0035, sampler_batch_seconds=1e-5)
    assert machine.run().gain.ratio == pytest.approx(2.5, rel=0.1)


def test_a_devices_part_of_the_step_is_kept_though_the_race_cannot_see_it():
    load = Load(cpu=0.03, step=0.02, queued=0.018, batches=100)
    result = on(load, 16, FORK, epochs=60).run()
    assert result.gain.real_steps
    assert result.workload.step_seconds == pytest.approx(0.02, rel=0.05)


def test_a_turn_in_which_the_model_compiled_is_taken_again():
    machine = script(ONE_IS_ENOUGH, {0: 16, 1: 10, 2: 10})
    loader = machine.loaders[0]
    feed = loader.feed

    def compile_in_the_first_turn(request):
        trial = feed(request)
        if len(requests_of(machine, Feed)) != 2:
            return trial
        loader.bench.now += 50
        return replace(trial, compile_seconds=50)

    loader.feed = compile_in_the_first_turn
    result = machine.run()
    assert not any(trial.compile_seconds for trial in result.trials)
    assert result.gain.rounds >= 4


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.long)])
def test_on_a_noisy_machine_the_guess_never_wins_by_much_and_the_claim_holds(seeds):
    slowdowns_against_the_guess = []
    errors_of_the_claim = []
    for seed in seeds:
        draw = random.Random(seed)
        milliseconds = {0: 16, 1: draw.uniform(9, 19), 2: draw.uniform(9, 19)}
        load = draw.choice([ONE_IS_ENOUGH, WORKERS_GAIN_NOTHING])
        result = script(load, milliseconds, step=0.008, seed=seed, noise=0.07).run()
        ours = milliseconds[answer(result).num_workers]
        claimed = result.gain.ratio if result.gain else 1.0
        slowdowns_against_the_guess.append(ours / milliseconds[2])
        errors_of_the_claim.append(abs(claimed * ours / milliseconds[0] - 1))
    assert max(slowdowns_against_the_guess) < 1.15
    assert max(errors_of_the_claim) < 0.15


def short_script(own_settings):
    """Return a simulated script whose step competes with loading for two cores, and has few steps."""
    load = Load(cpu=0.08, step=0.25, batches=4)
    return on(load, 2, FORK, epochs=3, step_cores=2.0, own_settings=own_settings)


def test_a_small_projected_gain_is_no_reason_to_add_workers():
    assert answer(short_script(Settings()).run(real_steps=5)) == Settings()


def test_a_small_projected_gain_is_a_reason_to_drop_workers():
    result = short_script(Settings(8, "fork")).run(real_steps=5)
    assert result.gain.ratio < 1.5
    assert answer(result).num_workers < 8
