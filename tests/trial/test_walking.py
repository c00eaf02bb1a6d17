"""The walk finds every part of a dataset wherever it is, and leaves the data alone."""

import collections
import dataclasses
import pickle
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from loadertune.script.inside import sites
from loadertune.trial.failures import unpicklable_part
from loadertune.trial.inspecting import attributes, walking
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.timing.transforms import TransformTimer


class Holding(Dataset):
    """A dataset whose attributes are the keywords that it is given."""

    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index * self.scale


class Scheduled(Holding):
    """A dataset that has a `set_epoch` method."""

    def set_epoch(self, epoch):
        self.epoch = epoch


class Jitter:
    """A transform that keeps its own random generator in a slot."""

    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, sample):
        return sample


class InheritedJitter(Jitter):
    __slots__ = ()


class ListOfFiles(list):
    """A dataset that is a list, and that fails the test if any of its samples is read."""

    def __getitem__(self, index):
        raise AssertionError("This would load a sample.")

    __iter__ = __getitem__


@dataclasses.dataclass
class Record:
    name: str
    extra: object = None


def generators_in(dataset):
    """Returns the paths of the random generators that the walk finds."""
    return [path for path, thing in attributes.walk(dataset) if attributes.generator_kind(thing)]


@pytest.mark.parametrize("count", [30, 5000])
def test_set_epoch_is_found_on_every_part_of_a_concatenation(count):
    dataset = ConcatDataset([Scheduled(files=[f"{n}.jpg" for n in range(50)]) for _ in range(count)])
    found = attributes.with_set_epoch(attributes.walk(dataset))
    assert list(found) == [f"datasets[{n}]" for n in range(count)]
    assert attributes.unsearched(dataset) is None


def test_only_the_outermost_set_epoch_is_called():
    dataset = Holding(a=Scheduled(inner=[Scheduled()]), ab=Scheduled())
    assert list(attributes.with_set_epoch(attributes.walk(dataset))) == ["a", "ab"]


def test_a_generator_is_found_under_any_number_of_subsets():
    dataset = Holding(rng=torch.Generator())
    for _ in range(300):
        dataset = Subset(dataset, list(range(40)))
    assert generators_in(dataset) == ["dataset." * 300 + "rng"]


def test_the_file_of_a_deeply_wrapped_dataset_is_one_that_an_answer_depends_on():
    dataset = Holding()
    for _ in range(9):
        dataset = Subset(dataset, [0])
    assert sites._files_defining(dataset) == [__file__]


def with_last(count, filler, last):
    """Returns a list of `count` items, all of which are `filler` except for the last."""
    return [filler] * (count - 1) + [last]


@pytest.mark.parametrize(
    ("held", "path"),
    [
        (with_last(200, abs, InheritedJitter()), "held[199].rng"),
        (tuple(with_last(30, "name", np.random.default_rng())), "held[29]"),
        (dict(enumerate(with_last(30, 0, Holding(rng=np.random.RandomState())))), "held[29].rng"),
        (with_last(30, (0, 1), (Holding(rng=random.Random()), 0.5)), "held[29][0].rng"),
        (
            with_last(9000, Record("a"), Record("b", {"steps": [Jitter()]})),
            "held[8999].extra['steps'][0].rng",
        ),
        (collections.deque(with_last(30, 0, Jitter())), "held[29].rng"),
        (collections.UserDict(enumerate(with_last(30, 0, Jitter()))), "held.data[29].rng"),
        ({Jitter()}, "held[0].rng"),
        (np.array(with_last(30, "name", Jitter())), "held[29].rng"),
        (np.array(with_last(9000, Record("a"), Record("b", Jitter()))), "held[8999].extra.rng"),
        (with_last(30, np.zeros(2), np.array([None, Jitter()])), "held[29][1].rng"),
    ],
)
def test_a_generator_is_found_at_the_end_of_any_container(held, path):
    assert generators_in(Holding(held=held)) == [path]


def test_a_generator_is_found_after_the_examples_have_run_out():
    columns = {f"column{n}": list(range(30)) for n in range(400)}
    deep = Record("a", Record("b", Record("c", Record("d", [[Jitter()]]))))
    assert generators_in(Holding(**columns, deep=deep)) == ["deep.extra.extra.extra.extra[0][0].rng"]


def test_a_dataset_that_is_a_list_has_attributes_too():
    dataset = ListOfFiles(range(99))
    dataset.rng = random.Random()
    assert generators_in(dataset) == ["rng"]


def test_the_counters_of_a_late_part_are_state():
    dataset = ConcatDataset([Holding(files=list(range(50)), calls=n) for n in range(1000)])
    assert attributes.state_of(dataset)["datasets[999].calls"] == "999"


def test_a_change_to_a_late_part_shows_in_the_snapshot():
    dataset = ConcatDataset([Holding(scale=1) for _ in range(30)])
    state = SampleState(dataset)
    before = state.snapshot()
    dataset.datasets[29].scale = 2
    changed = [path for path, value in state.snapshot().items() if before[path] != value]
    assert changed == ["datasets[29].scale"]


def test_a_late_transform_that_does_not_pickle_is_named():
    dataset = Holding(steps=with_last(100, abs, lambda sample: sample))
    assert unpicklable_part({"": dataset}, pickle.dump) == "steps[99]"


def test_every_step_of_a_long_pipeline_is_timed():
    steps = [Jitter() for _ in range(100)]
    timer = TransformTimer(Holding(steps=steps))
    with timer.timing():
        for step in steps:
            step(0)
    assert len(timer.seconds_each()) == 100


def linked_records(count):
    """Returns records that form a ring, in which each refers many times to the next."""
    records = [Record(str(n)) for n in range(count)]
    for record, following in zip(records, records[1:] + records[:1], strict=True):
        record.extra = [following] * 30
    return records


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["photo.jpg"] * 2_000_000,
        lambda: [(f"{n}.jpg", n) for n in range(100_000)],
        lambda: {n: Record("photo.jpg", {"box": [n, n]}) for n in range(50_000)},
        lambda: [Record("photo.jpg", abs) for _ in range(50_000)],
        lambda: [[0] * 100_000] * 10_000,
        lambda: linked_records(20_000),
        lambda: np.array(["photo.jpg"] * 2_000_000, dtype=object),
        lambda: [ElementTree.Element("box", x=str(n)) for n in range(20_000)],
    ],
    ids=["strings", "pairs", "records", "one transform", "one list", "a graph", "an array", "annotations"],
)
def test_data_is_not_visited_one_by_one(make):
    dataset = Holding(samples=make())
    assert len(list(attributes.walk(dataset))) < 5100
    assert attributes.unsearched(dataset) is None


def test_a_long_list_of_data_is_sifted_only_once(monkeypatch):
    dataset = Holding(samples=["photo.jpg"] * 1_000_000)
    assert generators_in(dataset) == []
    with monkeypatch.context() as patch:
        patch.setattr(walking._Search, "ways_to_parts", None)
        assert generators_in(dataset) == []
    dataset.samples.append(random.Random())
    assert generators_in(dataset) == ["samples[1000000]"]


def test_a_generator_that_fills_an_empty_place_is_found():
    dataset = Holding(rngs=[None] * 300_000)
    assert generators_in(dataset) == []
    dataset.rngs[777] = random.Random()
    assert generators_in(dataset) == ["rngs[777]"]


def test_reaching_the_limit_on_objects_is_reported(monkeypatch):
    monkeypatch.setattr(walking, "_MOST_OBJECTS", 100)
    assert attributes.unsearched(Holding(steps=[Jitter() for _ in range(200)])) == "steps"


def test_reaching_the_limit_on_sifting_is_reported(monkeypatch):
    monkeypatch.setattr(walking, "_MOST_SIFTED_FOR_PARTS", 100)
    dataset = Holding(outer=with_last(30, 0, with_last(200, 0, Jitter())))
    assert attributes.unsearched(dataset) == "outer[29]"
