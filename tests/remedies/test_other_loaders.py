"""A cache acts only on the threads that read through it, whatever else the process does meanwhile."""

import dataclasses
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from caches import entries_of, new_store, while_reading, with_decoders, write_photos
from dataset_traits import made
from PIL import Image, JpegImagePlugin

from loadertune.remedies.caching import printed_versions
from loadertune.remedies.caching.printed_files import FILE_WATCHER
from loadertune.remedies.caching.printed_state import LONG, generator_states
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_lists import split_transform
from loadertune.remedies.threads.printed import Threaded

JPEG = "Pillow's JPEG"


def pixels_of(path):
    return Image.open(path).tobytes()


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


def test_another_thread_decodes_as_usual_during_a_read(photos):
    store = new_store()
    with while_reading(lambda dataset: with_decoders(dataset, store, JPEG)):
        pixels_of(photos[0])
    assert store.header().entries == 0


def test_two_wrapped_datasets_that_overlap_leave_nothing_patched(photos):
    store = new_store()
    second = with_decoders(made(lambda self, i: pixels_of(photos[i])), store, JPEG)
    with while_reading(lambda dataset: with_decoders(dataset, new_store(), JPEG)):
        assert second[0] == pixels_of(photos[0])
    assert "load" not in vars(JpegImagePlugin.JpegImageFile)
    before = store.header().entries
    second[1]
    assert store.header().entries == before + 1


def test_a_read_keeps_its_patches_when_another_threads_read_ends(photos):
    has_begun = threading.Event()
    other_has_ended = threading.Event()

    def read(self, index):
        if index == 0:
            pool.submit(cached.__getitem__, 1)
            assert has_begun.wait(30)
            return None
        has_begun.set()
        assert other_has_ended.wait(30)
        return pixels_of(photos[0])

    store = new_store()
    cached = with_decoders(made(read), store, JPEG)
    with ThreadPoolExecutor(1) as pool:
        cached[0]
        other_has_ended.set()
    assert store.header().entries == 1
    assert "load" not in vars(JpegImagePlugin.JpegImageFile)


def test_the_threads_of_the_same_answer_use_the_cache(photos):
    store = new_store()
    cached = with_decoders(made(lambda self, i: pixels_of(photos[i])), store, JPEG)
    assert Threaded(cached, 4).__getitems__(list(range(8))) == list(map(pixels_of, photos))
    assert store.header().entries == 8


def test_another_thread_is_not_made_to_wait_for_a_fresh_file(tmp_path, monkeypatch):
    sleeps = []
    (tmp_path / "fresh").touch()
    now = (tmp_path / "fresh").stat().st_mtime_ns
    clock = types.SimpleNamespace(time_ns=lambda: now, sleep=sleeps.append)
    monkeypatch.setattr(printed_versions, "time", clock)
    with FILE_WATCHER.watching(), ThreadPoolExecutor(1) as pool:
        pool.submit(os.stat, tmp_path / "fresh").result()
    assert sleeps == []


def test_a_worker_that_is_a_thread_sees_a_change_to_a_long_list(monkeypatch):
    info = types.SimpleNamespace(worker_method="thread")
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: info)
    dataset = made(lambda self, i: self.labels[i], labels=[0] * (LONG + 1))
    cached = Cached(dataset, new_store())
    with ThreadPoolExecutor(1) as worker:
        worker.submit(cached.__getitem__, 0).result()
        assert entries_of(cached) == 1
        dataset.labels[0] = 7
        assert worker.submit(cached.__getitem__, 0).result() == 7


@dataclasses.dataclass(frozen=True, slots=True)
class ThreadsGenerators:
    """Imitates the generators that torch gives a worker that is a thread."""

    python: random.Random
    torchs: torch.Generator


@pytest.mark.parametrize(
    "draw", [lambda own: own.python.random(), lambda own: torch.rand(1, generator=own.torchs)]
)
def test_a_draw_from_a_thread_workers_own_generator_is_seen(draw, monkeypatch):
    info = types.SimpleNamespace(rng=ThreadsGenerators(random.Random(0), torch.Generator()))
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: info)
    before = generator_states()
    assert generator_states() == before
    draw(info.rng)
    assert generator_states() != before


class Compose:
    """Imitates the list of albumentations."""

    __module__ = "albumentations"
    processors = ()
    p = 1

    def __init__(self, steps):
        self.transforms = steps

    def __call__(self, **data):
        self.was_called = True
        return [step() for step in self.transforms]


def test_a_list_of_albumentations_stays_whole_for_others_while_its_rest_runs():
    def count_the_steps():
        return len(compose.transforms)

    count_the_steps.p = 1
    compose = Compose([count_the_steps, count_the_steps])
    assert split_transform(compose, ["function"]).run_rest((), {}) == [2]
    assert compose.was_called
