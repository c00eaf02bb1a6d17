"""Helpers for the tests of the caches, with a comparison that notices any change of byte, dtype or stride."""

import contextlib
import os
import sys
import threading
import time

import numpy as np
import pytest
import torch
from dataset_traits import made, traits
from helpers import workload_with
from PIL import Image
from torch.utils.data import DataLoader

from loadertune.answer.snippet import snippet_for
from loadertune.remedies import usable
from loadertune.remedies.caching.printed_shared_file import CACHE_PLATFORMS, file_without_a_name
from loadertune.remedies.caching.printed_store import Store
from loadertune.remedies.caching.printed_versions import TICK
from loadertune.remedies.decoder_cache.decoders import DECODERS
from loadertune.remedies.decoder_cache.probe import wrapped
from loadertune.results import Settings
from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes

needs_a_cache = pytest.mark.skipif(sys.platform not in CACHE_PLATFORMS, reason="this platform has no cache")


def skip_without_a_cache():
    if sys.platform not in CACHE_PLATFORMS:
        pytest.skip("this platform has no cache")


def without_linuxs_calls(monkeypatch):
    """Removes the functions of `os` that a Python built for macOS 10 lacks, for one test."""
    for name in ("memfd_create", "preadv"):
        monkeypatch.delattr(os, name, raising=False)


def new_store(megabytes=8):
    """Returns an empty cache store of this size, or skips the test on a platform that has no cache."""
    skip_without_a_cache()
    return Store(file_without_a_name("test"), megabytes << 20)


def entries_of(wrapper):
    """Returns the number of entries in the store of a dataset's cache wrapper."""
    return wrapper._store.header().entries


def with_decoders(dataset, store, *names):
    """Wraps the dataset to cache the results of the named decoders, however little time they take."""
    return wrapped(dataset, store, [DECODERS[name] for name in names])


def let_files_age():
    """Waits until files that were just written are old enough for the decoder cache to keep their content."""
    time.sleep(2 * TICK)


def noise(seed, size=(48, 36), mode="RGB"):
    """Returns a PIL image of random pixels, which is the same for the same seed."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def write_photos(folder):
    """Writes eight JPEG files, waits until they are old enough to be cached, and returns their paths."""
    paths = [folder / f"{number}.jpg" for number in range(8)]
    for number, path in enumerate(paths):
        noise(number, (96, 72)).save(path)
    let_files_age()
    return paths


def exactly(thing):
    """Returns a plain value to compare a sample by, which differs if any class, layout or byte differs."""
    if isinstance(thing, torch.Tensor):
        flat = thing.as_subclass(torch.Tensor).contiguous().reshape(-1)
        values = flat.view(torch.uint8).numpy().tobytes()
        affine = exactly(getattr(thing, "affine", None))  # MONAI's tensors carry this matrix.
        return type(thing), thing.dtype, tuple(thing.shape), thing.stride(), values, affine
    if isinstance(thing, np.ndarray):
        return type(thing), thing.dtype, thing.shape, thing.strides, thing.flags.writeable, thing.tobytes()
    if isinstance(thing, Image.Image):
        return type(thing), thing.mode, thing.size, thing.tobytes(), thing.getpalette(), thing.info
    if isinstance(thing, dict):
        return type(thing), [(key, exactly(value)) for key, value in thing.items()]
    if isinstance(thing, list | tuple):
        return type(thing), [exactly(part) for part in thing]
    return thing


def epochs_of(reader, dataset, count=3):
    """Reads `count` epochs from `reader`, and returns every sample in a form that can be compared exactly.

    `reader` is `dataset` itself or a wrapper of it. Every call starts from the same random state. If the
    dataset has a method `between`, it is called before each epoch.
    """
    samples = []
    with seeds.seeded(0), attributes.generators_rewound(dataset):
        for epoch in range(count):
            if hasattr(dataset, "between"):
                dataset.between(epoch)
            for batch in DataLoader(reader, 4, collate_fn=list):
                samples += map(exactly, batch)
    return samples


def pasted(dataset, *remedies, megabytes=64):
    """Inspects the dataset, and returns it wrapped by the code that loadertune prints for these remedies.

    Returns None if one of the remedies is not offered for this dataset.
    """
    skip_without_a_cache()
    facts = {"samples": len(dataset), "batch_size": len(dataset), "wraps": True, "traits": traits(dataset)}
    workload = workload_with(epochs=10, cache_bytes=megabytes << 20, **facts)
    if not all(usable(name, Settings(), workload, "linux") for name in remedies):
        return None
    names = {"__name__": "loader_settings"}
    exec(snippet_for(Settings(remedies=remedies), workload), names)
    return names["wrap_dataset"](dataset)


@contextlib.contextmanager
def while_reading(wrap):
    """Keeps another thread paused inside `__getitem__` of a dataset that `wrap` has wrapped, during the
    block.
    """
    has_begun = threading.Event()
    may_end = threading.Event()

    def pause():
        has_begun.set()
        may_end.wait()

    wrapped = wrap(made(lambda self, i: threading.current_thread().pause()))
    reader = threading.Thread(target=wrapped.__getitem__, args=(0,))
    reader.pause = pause
    reader.start()
    try:
        assert has_begun.wait(30)
        yield
    finally:
        may_end.set()
        reader.join()


@contextlib.contextmanager
def counting_calls(owner, name):
    """Patches the function `owner.name`, and yields a list that gets each call's positional arguments."""
    calls = []
    original = getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, counted)
    try:
        yield calls
    finally:
        setattr(owner, name, original)
