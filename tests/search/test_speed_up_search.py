"""Which speed-ups the search tries and keeps, on a simulated machine."""

import re
from dataclasses import replace

import pytest
from simulated import answer, timed
from simulated_machine import SimulatedLoader, SimulatedMachine
from simulation import Load

from loadertune.results import BatchShape, Failure, Settings, Traits, Trial

LARGE = {"batch": BatchShape(80 << 20, 80 << 20, 1, 0)}
DECODING = Load(cpu=0.15, send=0.005, receive=0.005)
WAITING = Load(cpu=0.004, read=0.4, batches=64)
THREADS = {f"threads-{count}": {"read": 0.4 / min(count, 32)} for count in (2, 4, 8, 16, 32, 64)}
CRASHES = None


class LoaderWithEffects(SimulatedLoader):
    """A simulated loader on which each remedy changes the load as `effects` says, or crashes."""

    def __init__(self, load, effects, traits=None, **facts):
        super().__init__(load, cores=4, noise=0.01, **facts)
        self.traits = traits
        self._effects = effects

    def measure(self, request):
        plain = self.bench.load
        changes = {}
        for name in request.settings.remedies:
            effect = self._effects.get(name, {})
            if effect is CRASHES:
                return Trial(request.settings, failure=Failure("worker-died", "it crashed"))
            changes |= effect
        self.bench.load = replace(plain, **changes)
        trial = self.bench.measure(request)
        self.bench.load = plain
        return trial


def tried(result):
    """Returns the remedies of each search trial that had any."""
    return [settings.remedies for settings in timed(result, "search") if settings.remedies]


@pytest.mark.parametrize(
    ("effects", "kept"),
    [
        ({"reused-buffers": {"cpu": 0.08}}, ("reused-buffers",)),
        ({"kept-memory": {"cpu": 0.08}}, ("kept-memory",)),
        ({}, ()),
        ({"reused-buffers": CRASHES}, ()),
    ],
)
def test_only_what_wins_is_kept_and_the_workers_stay(effects, kept):
    result = SimulatedMachine(LoaderWithEffects(DECODING, effects, **LARGE)).tune()
    assert answer(result).remedies == kept
    assert answer(result).num_workers >= 3
    assert 0 < len(tried(result)) <= 8


@pytest.mark.parametrize(
    ("load", "facts"),
    [
        (DECODING, {}),
        (replace(DECODING, step=0.5), LARGE),
        (WAITING, {"traits": Traits()}),
        (WAITING, {"wraps": True, "traits": Traits(against_threads="it counts")}),
    ],
)
def test_no_speed_up_is_tried_where_it_cannot_pay_or_may_not_be_used(load, facts):
    result = SimulatedMachine(LoaderWithEffects(load, {}, **facts), contexts=("fork",)).tune()
    assert tried(result) == []


def test_threads_replace_workers_that_are_slow_to_start():
    loader = LoaderWithEffects(replace(WAITING, imports=6), THREADS, wraps=True, traits=Traits())
    result = SimulatedMachine(loader, contexts=("spawn",)).tune(budget=120)
    assert answer(result) == Settings(remedies=("threads-32",))
    with_workers = [settings for settings in timed(result) if settings.num_workers > 1]
    assert with_workers == [result.keywords_only.settings]


@pytest.mark.parametrize(
    ("traits", "flags"),
    [
        (Traits(against_cache="random"), ["--wrap"]),
        (Traits(against_threads="it counts", cached_bytes=1 << 20), ["--cache"]),
        (Traits(against_threads="it counts", against_cache="random"), []),
    ],
)
def test_one_line_names_the_flags_that_would_pay(traits, flags):
    result = SimulatedMachine(LoaderWithEffects(WAITING, {}, traits, samples=2048)).tune(max_workers=4)
    said = "".join(finding.message for finding in result.findings if finding.code == "try-a-wrapper")
    assert re.findall(r"--\w+", said) == flags
