"""The epoch timer counts the right time, for a trial and for a script's own steps. The clock is fake."""

import time

import pytest
from torch.utils.data import DataLoader

from loadertune.protocol.messages import Feed
from loadertune.results import Settings
from loadertune.script.inside.fed_run import ScriptSteps
from loadertune.trial import internals
from loadertune.trial.timing.epoch_timer import Consumer, EpochEnd, EpochTimer


class Clock:
    now = 0.0


@pytest.fixture
def clock(monkeypatch):
    """Replaces `time.perf_counter` with a clock that moves only when a test adds to its `now`."""
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def loader_of(batches, clock):
    """Returns a loader with this many batches, each of which takes one second on the fake clock."""

    def collate(batch):
        clock.now += 1
        return batch

    return DataLoader(range(batches), collate_fn=collate)


class StandIn(Consumer):
    """A consumer that takes 0.5 s to receive a batch, 1000 s to inspect the first, and 10 s for a step."""

    def __init__(self, clock):
        self.clock = clock

    def receive(self, batch, timer):
        self.clock.now += 0.5

    def inspect_first(self, batch, timer):
        self.clock.now += 1000

    def step(self, timer):
        self.clock.now += 10
        return True

    def finish(self, timer):
        return EpochEnd((), timer.clock.read(), complete=True)


def test_receiving_and_steps_are_timed_but_inspecting_is_not(clock):
    epoch = EpochTimer(loader_of(3, clock), StandIn(clock), lambda heartbeat: None).run()
    assert epoch.first_batch == 1.5
    assert epoch.batches == 3
    assert epoch.seconds == 34.5


def script_steps():
    """Returns the consumer for a script's turn of four batches, of which the first is a warm-up."""
    request = Feed(Settings(0), "", offset=0, settling=1, batches=4, epoch_batches=9)
    return ScriptSteps(request, set())


def fed_epoch(clock, available, validates_after=None, each_step=lambda steps, number: None):
    """Feeds four batches to a loop whose steps take ten seconds, and returns the timed epoch.

    The loader has `available` batches. The loop validates for 1000 s after batch number `validates_after`.
    """
    steps = script_steps()
    timer = EpochTimer(loader_of(available, clock), steps, lambda heartbeat: None)
    batches = timer.hand_out_batches()
    try:
        while True:
            next(batches)
            clock.now += 10
            each_step(steps, timer.batches)
            if timer.batches == validates_after:
                clock.now += 1000
                steps.note_more_than_a_step()
    except StopIteration as end:
        return end.value


def test_a_turn_ends_with_the_batches_that_were_asked_for(clock):
    epoch = fed_epoch(clock, available=9)
    assert epoch.marks == ((1, 11), (4, 44))
    assert not epoch.complete


def test_a_turn_that_runs_out_of_batches_is_a_whole_epoch(clock):
    epoch = fed_epoch(clock, available=1)
    assert epoch.marks == ((1, 11),)
    assert epoch.complete


def test_validation_counts_as_one_usual_step(clock):
    assert fed_epoch(clock, available=9, validates_after=3).seconds == 44


def test_a_step_that_compiles_counts_as_one_usual_step(clock, monkeypatch):
    def compile_in_the_third(steps, number):
        if number == 3:
            clock.now += 1000
            monkeypatch.setattr(internals, "graphs_compiled", lambda: -1)

    assert fed_epoch(clock, available=9, each_step=compile_in_the_third).seconds == 44


@pytest.mark.parametrize(("step_seconds", "is_alive"), [(100, True), (1000, False)])
def test_a_long_step_sends_heartbeats_but_an_endless_one_does_not(step_seconds, is_alive, clock):
    heartbeats = []
    steps = script_steps()
    batches = EpochTimer(loader_of(9, clock), steps, heartbeats.append).hand_out_batches()
    next(batches)
    clock.now += step_seconds
    heartbeats.clear()
    steps.keep_alive()
    assert bool(heartbeats) is is_alive


def test_no_heartbeat_is_sent_while_the_script_waits_for_a_batch(clock):
    heartbeats = []
    steps = script_steps()
    timer = EpochTimer(loader_of(9, clock), steps, heartbeats.append)
    steps.receive(None, timer)
    steps.step(timer)
    steps.keep_alive()
    assert heartbeats == []
