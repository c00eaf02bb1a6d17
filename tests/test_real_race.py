"""The race on real steps, and one line's answer for several loaders, on seeded timings."""

import itertools
import random
from types import SimpleNamespace

import pytest
from replay import searched
from simulation import Load
from test_search import on

from loadertune.diagnose.memory import Footprint
from loadertune.model.found import FoundLoader, TrainingStep
from loadertune.results import Ban, CallSite, Epoch, Machine, Node, Settings, Trial
from loadertune.search import real_race
from loadertune.search.gain import wins
from loadertune.tuning import shared_line

LOAD = Load(cpu=0.012, read=0.0, step=0.008, batches=2000)
STEP = 0.02  # with no workers, loading included


@pytest.fixture(scope="module")
def runner():
    made = on(LOAD, 16)
    made.challenger = searched(made)
    return made


def loader(steps, cycle=1):
    return FoundLoader(
        1, CallSite("a.py:1", "", ()), (1, 1), TrainingStep(), most_real_steps=steps, cycle=cycle
    )


def raced(runner, true_gain, seed=0, steps=5000, ends_after=None):
    noise, asked = random.Random(seed), []

    def feed(request):
        asked.append(request)
        if ends_after and len(asked) > ends_after:
            return "it raised IndexError"
        each = STEP / (true_gain if request.settings.num_workers else 1) * noise.lognormvariate(0, 0.05)
        marks = tuple((count, count * each) for count in (request.settling, request.batches) if count)
        epoch = Epoch(0.0, each, marks, request.batches, marks[-1][1], 0.0, False)
        return Trial(request.settings, "race", (epoch,), kept_workers=True, real_steps=True)

    race = real_race.RealRace(runner.challenger)
    real_race.run(
        runner, real_race.schedule(race.challenger, runner.forecast, loader(steps), 60), steps, feed, race
    )
    return race, asked


@pytest.mark.parametrize("true_gain", [0.9, 1.0, 1.3, 2.5])
def test_the_figure_is_the_real_steps_own_whatever_the_stand_in_promised(true_gain, runner):
    races = [raced(runner, true_gain, seed)[0] for seed in range(40)]
    assert all(race.gain.ratio == pytest.approx(true_gain, rel=0.12) for race in races)
    assert sum(race.gain.low <= true_gain <= race.gain.high for race in races) >= 34
    won = sum(wins(race.gain, race.estimates[Settings()]) for race in races)
    assert won == 40 if true_gain > 1 else won <= 3
    seconds = [races[0].estimates[s].projected_seconds for s in (Settings(), runner.challenger)]
    assert seconds[0] / seconds[1] == pytest.approx(races[0].gain.ratio)


def test_they_take_turns_on_unread_batches_and_within_the_scripts_steps(runner):
    _, (_, *asked) = raced(runner, 1.02, steps=300)
    assert [bool(request.settings.num_workers) for request in asked[:4]] == [True, False, False, True]
    assert sum(request.batches for request in asked) < 300
    assert all(one.offset + one.batches <= two.offset for one, two in itertools.pairwise(asked))


def test_a_script_that_ends_early_proves_no_gain_but_may_prove_a_loss(runner):
    (gain, _), (loss, _) = (raced(runner, true_gain, ends_after=5) for true_gain in (1.3, 0.7))
    assert (gain.gain, gain.why_not, loss.gain.ratio < 1) == (None, "it raised IndexError", True)


def test_a_schedule_times_whole_cycles_or_says_what_it_lacks(runner):
    def schedule(steps, seconds):
        return real_race.schedule(runner.challenger, runner.forecast, loader(steps, cycle=4), seconds)

    assert [(turn.batches - turn.settling) % 4 for turn in schedule(5000, 60).turns] == [0, 0]
    assert ("too few steps" in schedule(20, 60), "no time" in schedule(5000, 0.1)) == (True, True)


def member(runner):
    searched(runner)
    return SimpleNamespace(runner=runner)


def test_one_line_respects_each_loaders_findings_and_their_memory_together(monkeypatch):
    monkeypatch.setattr(shared_line, "_was_checked", lambda settings, tools: True)
    slow = Load(cpu=0.002, read=0.2, step=0.01, batches=500)
    training, validation = member(on(slow, 16)), member(on(slow, 16))
    assert shared_line.best_for_all([training, validation]).num_workers >= 16
    unsplit = member(on(slow, 16, bans=[Ban(min_workers=2)]))
    assert shared_line.best_for_all([training, unsplit]).num_workers == 1
    assert shared_line.best_for_all([training, member(on(slow, 16, bans=[Ban()]))]) is None

    machine = Machine("linux", "", "", "", 16, "", 64 << 30, 64 << 30, "", None, None, "", "fork")
    constraints = training.runner.constraints
    constraints.nodes = (Node("", (0,), machine),)
    constraints.beside.append(lambda settings: Footprint(settings.num_workers * (10 << 30), 0, 0))
    assert shared_line.best_for_all([training, validation]).num_workers == 5
    assert "and the script's other loaders" in constraints.limit_on(Settings(8, "fork")).message
