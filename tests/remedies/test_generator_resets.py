"""Threads are ruled out if a read sets a global generator in any way, and not if it only draws."""

import contextlib
import functools
import random
import types

import numpy as np
import numpy.random as npr
import pytest
import torch
from dataset_traits import made, traits
from numpy.random import seed as start_over
from torch import manual_seed as restart

from loadertune.trial import seeds
from loadertune.trial.inspecting.watched_reads import WatchedReads

# torch 2.2 lacks this module.
freeze_rng_state = pytest.importorskip("torch.testing._utils").freeze_rng_state


def by_computed_name(generator, name):
    """Returns a `__getitem__` that calls the generator's method by `getattr`, which source cannot show."""
    return lambda self, i: getattr(generator, name)(i) and i


def rewinds(generator, get, put):
    """Returns a `__getitem__` that saves the generator's state and restores it, with these two methods."""
    return lambda self, i: getattr(generator, put)(getattr(generator, get)()) and i


def forks(self, i):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(1)


def rarely(action):
    """Returns a `__getitem__` that runs `action` only for the last sample, which the probe seldom reads."""
    return lambda self, i: action(i) if i == 199 else i


def helper(i):
    npr.seed(i)


def imports_it(i):
    import numpy.random as generator

    generator.seed(i)


def imports_the_function(i):
    from random import seed as again

    again(i)


def takes_a_local_name(i):
    generator = np.random
    generator.seed(i)


@contextlib.contextmanager
def kept_state():
    state = npr.get_state()
    yield
    npr.set_state(state)


RESETS = {
    "python-seed": made(by_computed_name(random, "seed")),
    "numpy-seed": made(by_computed_name(npr, "seed")),
    "torch-seed": made(by_computed_name(torch.default_generator, "manual_seed")),
    "python-rewind": made(rewinds(random, "getstate", "setstate")),
    "numpy-rewind": made(rewinds(npr, "get_state", "set_state")),
    "torch-rewind": made(rewinds(torch, "get_rng_state", "set_rng_state")),
    "fork-rng": made(forks),
    "rare-alias": made(rarely(lambda i: npr.seed(i))),
    "rare-renamed": made(rarely(lambda i: start_over(i))),
    "rare-torch": made(rarely(lambda i: restart(i))),
    "rare-helper": made(rarely(helper)),
    "rare-import": made(rarely(imports_it)),
    "rare-import-from": made(rarely(imports_the_function)),
    "rare-local": made(rarely(takes_a_local_name)),
    "rare-partial": made(rarely(functools.partial(random.seed, version=2))),
    "rare-context": made(rarely(lambda i: kept_state())),
    "rare-fork-rng": made(rarely(lambda i: torch.random.fork_rng())),
    "rare-library": made(rarely(lambda i: freeze_rng_state())),
    "rare-attribute": made(lambda self, i: self.source.seed(i) if i == 199 else i, source=npr),
}


def seeds_its_own(self, i):
    generator = random.Random()
    generator.seed(i)
    return generator.random()


def seed(i):
    """Has the name of a seeding function, but seeds nothing."""
    return i + 1


LOOK_ALIKES = {
    "draws": made(lambda self, i: (random.random(), npr.randn(999), torch.randn(999))),
    "reads-the-state": made(lambda self, i: (npr.get_state()[2], torch.initial_seed())),
    "own-python": made(seeds_its_own),
    "own-numpy": made(lambda self, i: npr.RandomState(i).rand()),
    "own-torch": made(lambda self, i: torch.rand(1, generator=torch.Generator().manual_seed(i))),
    "function-named-seed": made(lambda self, i: seed(i)),
    "attribute-named-seed": made(
        lambda self, i: self.random.seed + random.random(), random=types.SimpleNamespace(seed=1)
    ),
    "library-that-draws": made(lambda self, i: self.drop(torch.ones(4)), drop=torch.nn.Dropout()),
}


@pytest.mark.parametrize("name", RESETS)
def test_a_read_that_sets_a_global_generator_rules_threads_out(name):
    assert "seeds or rewinds" in traits(RESETS[name])["against_threads"]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_read_that_only_draws_keeps_its_threads(name):
    assert traits(LOOK_ALIKES[name])["against_threads"] == ""


def test_watching_leaves_numpys_draws_as_they_are():
    with seeds.seeded(5):
        expected = [npr.randn() for _ in range(4)]
    drawn = []
    with seeds.seeded(5):
        WatchedReads(made(lambda self, i: drawn.append(npr.randn())), [0, 1, 2])
        following = npr.randn()
    assert [*drawn[:3], following] == expected
