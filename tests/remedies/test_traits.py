"""The probes rule a wrapper out for each dataset that it would harm, and allow it for safe look-alikes.

Most functions here serve as the `__getitem__` of a dataset that `made` builds.
"""

import copy
import functools
import io
import os
import random
import time
import types

import numpy as np
import pytest
import torch
from caches import new_store
from dataset_traits import built, counts, made, rarely_decodes, traits
from torch.utils.data import Dataset, Subset, TensorDataset

from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_heads import CachedHead
from loadertune.trial.inspecting import walking
from loadertune.trial.inspecting.sample_state import SampleState
from loadertune.trial.timing.profile import time_spent

SEEN = {}


def remembers_for_a_moment(self, i):
    self.current = i
    doubled, self.current = 2 * self.current, None  # The analysis must see into a tuple assignment.
    return doubled


def rarely_skips(self, i):
    if i == 199:
        self.skipped = i
    return i


def fills_a_buffer(self, i):
    self.buffer[:] = i
    return self.buffer.copy()


def fills_a_global(self, i):
    return SEEN.setdefault(i, i)


def seeks(self, i):
    self.file.seek(i)
    return self.file.read(1)


def pairs_by_seed(seed, draw):
    """Returns a `__getitem__` that reseeds a global generator, so that an image and its mask draw alike."""

    def read(self, i):
        number = random.randrange(999)
        seed(number)
        image = draw()
        seed(number)
        return image, draw()

    return read


def pairs_by_numpy(self, i):
    np.random.seed(i)
    return np.random.rand()


def push_and_pop(stack, i):
    """Returns `i`, unless another thread uses the same stack meanwhile."""
    stack.append(i)
    time.sleep(0.001 * (i % 3))
    return stack.pop()


class RareDecoder:
    scratch = np.zeros(4)

    def __call__(self, i):
        buffer = self.scratch
        buffer[:] = i
        return buffer.copy()


class RareCounter:
    def __call__(self, i):
        self.last = i


@functools.cache
def shard(number):
    return io.BytesIO(bytes(range(200)))


def fills_its_own_array(self, i):
    row = self.rows[i].copy()
    row[0], size = np.append(row, 1).sum(), self.size  # The analysis must see into a tuple assignment.
    size += 1
    return row


def in_a_closure():
    """Returns a dataset whose reads change a variable of a closure."""
    seen = []
    return made(lambda self, i: seen.append(i) or i)


@pytest.mark.parametrize(
    ("dataset", "why"),
    [
        (made(counts, reads=0), "`reads`"),
        (made(remembers_for_a_moment, current=None), "`current`"),
        (made(rarely_skips, skipped=None), "`skipped`"),
        (made(fills_a_buffer, buffer=np.zeros(4)), "`buffer`"),
        (made(fills_a_global), "SEEN"),
        (in_a_closure(), "seen"),
        (Subset(made(lambda self, i: self.rng.random(), rng=random.Random(0)), range(99)), "`dataset.rng`"),
        (made(pairs_by_seed(torch.manual_seed, lambda: torch.rand(1))), "seeds"),
        (made(pairs_by_seed(random.seed, random.random)), "seeds"),
        (made(pairs_by_numpy), "seeds"),
        (made(lambda self, i: f"{os.getpid()}.wav"), "process"),
        (made(lambda self, i: push_and_pop(self.stack, i), stack=[]), "differed"),
        (made(rarely_decodes, decode=RareDecoder()), "`scratch`"),
        (made(rarely_decodes, decode=RareCounter()), "`last`"),
        (made(lambda self, i: shard(i // 2).read(0)), "`shard`"),
        (made(fills_its_own_array, rows=np.ones((200, 2)), size=1), ""),
        (made(lambda self, i: (i, torch.rand(2))), ""),
        (made(lambda self, i: random.Random(self.seed + i).random(), seed=1), ""),
        (made(lambda self, i: types.SimpleNamespace(x=self.rows[i]).x, rows=np.ones((200, 2))), ""),
    ],
)
def test_threads_are_ruled_out_by_any_state(dataset, why):
    objection = traits(dataset)["against_threads"]
    assert why in objection
    assert bool(objection) == bool(why), objection


@pytest.mark.parametrize("buffering", [0, 4096])
def test_threads_may_not_share_a_place_in_a_file(buffering, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))
    with (tmp_path / "rows").open("rb", buffering) as file:
        assert "rows" in traits(made(seeks, file=file))["against_threads"]
    assert "BytesIO" in traits(made(seeks, file=io.BytesIO(bytes(200))))["against_threads"]


@pytest.mark.parametrize(
    "rare",
    [
        lambda transform, x: (transform(x) + 1000, 0),
        lambda transform, x: (x, 0),
        lambda transform, x: (transform(transform(x)), 0),
        lambda transform, x: (transform(x), transform(x)),
    ],
)
def test_a_rare_sample_that_does_not_end_with_its_transform_is_read_whole(rare):
    dataset = made(lambda self, i: rare(self.transform, i) if i == 199 else (self.transform(i), 0))
    dataset.transform = lambda x: 2 * x
    cached = CachedHead(dataset, new_store())
    assert [cached[i] for i in (198, 199) * 2] == [dataset[i] for i in (198, 199) * 2]


def test_a_copy_of_a_wrapped_dataset_has_attributes_of_its_own():
    cached = Cached(made(lambda self, i: i * self.scale, scale=1), new_store())
    other = copy.copy(cached)
    other.scale = 7
    assert cached[2] == 2
    assert other[2] == 14


ROWS = torch.arange(800.0).view(200, 4)
ONE_ODD_ROW = torch.cat([ROWS[:-1] / 800, ROWS[-1:]])


@pytest.mark.parametrize(
    ("dataset", "is_same"),
    [
        (Subset(TensorDataset(ROWS, ROWS[:, 0].long()), range(3, 200)), True),
        (made(lambda self, i: {"x": ROWS.numpy()[i] * 2, "y": ROWS.numpy()[i, 0]}), True),
        (made(lambda self, i: ROWS[i] - ROWS[i].mean()), False),
        (made(lambda self, i: ROWS[i][:2]), False),
        (made(lambda self, i: (ROWS[i], 1.0)), False),
        (made(lambda self, i: ONE_ODD_ROW[i] / ONE_ODD_ROW[i].max().clamp(min=1)), False),
        (made(lambda self, i: ROWS[i] * (1 + (torch.rand(()) < 1e-9))), False),
        (made(lambda self, i: int(i)), False),
    ],
)
def test_batched_indexing_must_give_every_batch_exactly(dataset, is_same):
    assert (traits(dataset)["batch_seconds"] > 0) == is_same


def test_a_collate_function_of_the_users_rules_out_batched_indexing():
    assert not traits(TensorDataset(ROWS), collate_fn=lambda rows: rows)["batch_seconds"]


def test_no_wrapper_is_offered_for_a_dataset_that_was_not_searched_in_full(monkeypatch):
    dataset = made(lambda self, i: ROWS[i], steps=[lambda row: row for _ in range(200)])
    assert traits(dataset)["batch_seconds"] > 0
    monkeypatch.setattr(walking, "_MOST_OBJECTS", 100)
    found = traits(dataset)
    assert found["against_threads"] == "`steps` holds too many objects to check them all"
    assert found["against_cache"] == found["against_threads"]
    assert found["batch_seconds"] == 0


class Blur:
    def __call__(self, image):
        time.sleep(0.005)
        return image


def to_floats(image):
    return image / 255


@pytest.mark.parametrize(
    ("last", "widened"),
    [(to_floats, True), (lambda x: torch.rand(x.shape), False), (lambda x: x * 0.0 + 999, False)],
)
def test_each_transform_is_timed_and_bytes_sent_as_floats_are_noticed(last, widened):
    def read(self, i):
        image = torch.randint(256, (3, 32, 32), dtype=torch.uint8)
        for step in self.steps:
            image = step(image)
        return image, i

    spent = time_spent(built(made(read, steps=[Blur(), last])), 0.01, 0)
    assert [name for name, _ in spent.transforms] == ["Blur", last.__name__]
    assert spent.transforms[0][1] >= 0.005
    if widened:
        assert spent.widened == (("batch[0]", 8 * 3 * 32 * 32 * 3),)
    else:
        assert spent.widened == ()


LIBRARY = """
class Table:
    def row(self, index):
        self.__init__()
        return index
"""
library = {"__name__": "tables"}
exec(compile(LIBRARY, "/site-packages/tables.py", "exec"), library)
Table = library["Table"]


class BuildsItsTransform(Dataset):
    """A dataset whose constructor names randomness, and which calls a library that reruns its own."""

    def __init__(self):
        self.rows = Table()
        self.transform = functools.partial(np.random.normal, scale=1)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.transform(self.rows.row(index))


def test_a_library_that_calls_its_own_constructor_does_not_make_the_datasets_count():
    dataset = BuildsItsTransform()
    assert BuildsItsTransform.__init__ not in SampleState(dataset).users_functions
