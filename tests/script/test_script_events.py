"""Tests the order in which a phase and its listeners get a script's events, and the reasons for a stop."""

import logging

import pytest
import torch
from torch.utils.data import DataLoader

from loadertune.script.inside.events import PassCut, Phase, ScriptEvents
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.stops import Stop


class Recorder(Listener):
    """A listener that appends its name and each event to a shared log."""

    def __init__(self, name, log):
        self.name = name
        self.log = log

    def pass_starting(self, seen_loader, loader):
        self.log.append(f"{self.name}: pass")

    def batch_wanted(self, seen_loader, iterator):
        self.log.append(f"{self.name}: wanted")

    def batch_made(self, seen_loader):
        self.log.append(f"{self.name}: made")

    def learning(self, optimizer_or_loss):
        self.log.append(f"{self.name}: learning")


class RecordingPhase(Recorder, Phase):
    pass


class TwoNegatedBatches(Phase):
    """A phase that negates the first two batches of a pass, and then cuts the pass short."""

    def next_batch(self, seen_loader, iterator, fetch):
        if seen_loader.fetches_in_pass == 2:
            raise PassCut
        return -fetch()


class Nested(list):
    """A dataset that reads another DataLoader for each sample."""

    def __getitem__(self, index):
        return sum(DataLoader([1, 2], batch_size=None))


@pytest.fixture
def events():
    events = ScriptEvents()
    events.install()
    yield events
    events.uninstall()


def test_the_phase_gets_each_event_before_the_listeners(events):
    log = []
    events.add(Recorder("listener", log))
    events.enter(RecordingPhase("phase", log), "the test begins")
    batch = next(iter(DataLoader([1.0])))
    batch.requires_grad_().backward()
    expected = []
    for event in ("pass", "wanted", "made", "learning"):
        expected += [f"phase: {event}", f"listener: {event}"]
    assert log == expected


def test_the_phase_gives_the_batches_and_may_end_the_pass(events):
    events.enter(TwoNegatedBatches(), "the test begins")
    assert list(DataLoader([1, 2, 3], batch_size=None)) == [-1, -2]


def test_a_loader_inside_a_dataset_is_not_the_scripts(events):
    assert list(DataLoader(Nested([0]), batch_size=None)) == [3]
    assert [seen_loader.dataset for seen_loader in events.loaders.all] == ["Nested"]


def test_validation_in_the_middle_of_a_step_is_not_taken_for_training(events):
    training = iter(DataLoader([1, 2]))
    next(training)
    with torch.no_grad():
        next(iter(DataLoader([3, 4, 5])))
    assert events.progress.live_loader.number == 1


def test_a_change_of_phase_is_logged_with_its_reason(caplog):
    with caplog.at_level(logging.DEBUG, "loadertune"):
        ScriptEvents().enter(TwoNegatedBatches(), "the test begins")
    assert caplog.messages == ["The phase is TwoNegatedBatches, because the test begins."]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_the_reason_for_a_refusal_leaves_out_the_advice(separator):
    stop = Stop.refusal("train.py", f"launched other.py.{separator}Do this instead.")
    assert stop.reason == "it launched other.py"
    assert stop.error.message == f"train.py launched other.py.{separator}Do this instead."
