"""The caches read the data as usual on another platform, and once a name that they rely on has changed."""

import io
import multiprocessing.reduction
import os
import pickle
import sys
import types
import warnings

import h5py
import numpy as np
import pytest
from caches import entries_of, exactly, let_files_age, new_store, noise, with_decoders
from dataset_traits import made
from helpers import workload_with
from PIL import Image

from loadertune.answer.decorator import decorator_module
from loadertune.answer.snippet import snippet_for
from loadertune.remedies import usable
from loadertune.remedies.caching.printed_changes import warn_library_changed
from loadertune.remedies.caching.printed_files import FILE_WATCHER
from loadertune.remedies.caching.printed_values import pack
from loadertune.remedies.decoder_cache.decoders import DECODERS
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.remedies.sample_cache.printed_heads import CachedHead
from loadertune.results import Settings
from loadertune.supervisor.wrapping import _objections

PILLOW = [name for name in DECODERS if name.startswith("Pillow")]
CACHES = [
    ("decoder-cache", {"decoders": PILLOW}),
    ("sample-cache", {"cached_bytes": 9}),
    ("sample-cache", {"cached_bytes": 9, "caches_reads": True, "cached_head": ["Resize"]}),
]


@pytest.fixture
def warned():
    """Yields a function that counts the warnings to tune again."""
    warn_library_changed.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: sum("Tune again" in str(warning.message) for warning in caught)


def cached_workload(traits):
    """Returns a workload of several epochs that allows a cache, with these results of the probes."""
    return workload_with(epochs=9, samples=1, wraps=True, cache_bytes=8 << 20, traits=traits)


@pytest.mark.parametrize(("name", "traits"), CACHES)
@pytest.mark.parametrize(("platform", "is_offered"), [("linux", True), ("darwin", False), ("win32", False)])
def test_a_cache_is_offered_on_linux_alone(name, traits, platform, is_offered):
    assert usable(name, Settings(), cached_workload(traits), platform) == is_offered


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_a_user_of_another_platform_is_told_why_there_is_no_cache(platform):
    objections = _objections(cached_workload({}), Settings(), platform)
    assert any("tested only on Linux" in objection for objection in objections)


def run_as_on_windows(code, monkeypatch):
    """Runs printed code without the POSIX calls that Windows lacks, and returns the names it defines."""
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "fcntl", None)
    for name in ("getuid", "pread", "pwrite", "register_at_fork"):
        monkeypatch.delattr(os, name, raising=False)
    names = {"__name__": "loader_settings"}
    exec(code, names)
    return names


@pytest.mark.parametrize(("name", "traits"), CACHES)
def test_a_pasted_cache_leaves_the_dataset_as_it_is_on_windows(name, traits, monkeypatch):
    dataset = made(lambda self, i: i)
    snippet = snippet_for(Settings(remedies=(name,)), cached_workload(traits))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="The cache is off on win32"):
        assert run_as_on_windows(snippet, patch)["wrap_dataset"](dataset) is dataset


@pytest.mark.parametrize(("name", "traits"), CACHES)
def test_a_pasted_cache_leaves_the_dataset_as_it_is_on_a_mac(name, traits, monkeypatch):
    dataset = made(lambda self, i: i)
    names = {"__name__": "loader_settings"}
    exec(snippet_for(Settings(remedies=(name,)), cached_workload(traits)), names)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="The cache is off on darwin"):
        patch.setattr(sys, "platform", "darwin")
        assert names["wrap_dataset"](dataset) is dataset


def test_the_decorator_leaves_the_function_as_it_is_on_windows(tmp_path, monkeypatch):
    module = decorator_module(8 << 20, str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="The cache is off on win32"):
        assert run_as_on_windows(module, patch)["cached"](noise) is noise
    assert not (tmp_path / "cache").exists()


def test_a_copy_is_the_bare_dataset_if_a_spawn_cannot_be_recognised(warned, monkeypatch):
    monkeypatch.delattr(multiprocessing.context, "get_spawning_popen")
    cached = Cached([1, 2], new_store())
    assert [pickle.loads(pickle.dumps(cached)) for _ in range(2)] == [[1, 2]] * 2
    assert warned() == 1


class Handle:
    """Imitates a changed DupFd that has no `detach`."""

    def __init__(self, descriptor):
        self.descriptor = descriptor


class HandleOfAnotherFile(Handle):
    """Imitates a changed DupFd that hands over the wrong descriptor."""

    def detach(self):
        return 2


@pytest.mark.parametrize("changed", [None, lambda descriptor, mode: None, Handle, HandleOfAnotherFile])
def test_a_worker_that_cannot_be_handed_the_file_only_misses(changed, warned, monkeypatch):
    monkeypatch.setattr(multiprocessing.reduction, "DupFd", changed)
    if changed is None:
        monkeypatch.delattr(multiprocessing.reduction, "DupFd")
    in_the_worker = pickle.loads(pickle.dumps(new_store()))
    in_the_worker.put("key", pack(1))
    assert in_the_worker.get("key") is None
    assert Cached([1, 2], in_the_worker)[1] == 2
    assert warned() == 1


def rename(monkeypatch, old, new):
    """Renames an attribute in all of Pillow's own code, and returns how many functions used it."""
    things = []
    for name, module in list(sys.modules.items()):
        if name.startswith("PIL."):
            things += vars(module).values()
    classes = {thing for thing in things if isinstance(thing, type) and thing.__module__.startswith("PIL.")}
    for kind in classes:
        for member in vars(kind).values():
            things += [member, getattr(member, "fget", None), getattr(member, "fset", None)]
        if old in vars(kind):
            monkeypatch.setattr(kind, new, vars(kind)[old], raising=False)
            monkeypatch.delattr(kind, old)
    functions = {thing for thing in things if isinstance(thing, types.FunctionType)}
    count = 0
    for function in functions:
        code = function.__code__
        if function.__module__.startswith("PIL.") and old in code.co_names + code.co_consts:
            names = tuple(new if name == old else name for name in code.co_names)
            constants = tuple(new if constant == old else constant for constant in code.co_consts)
            monkeypatch.setattr(function, "__code__", code.replace(co_names=names, co_consts=constants))
            count += 1
    return count


def edits_and_reads(self, index):
    """Serves as a `__getitem__` that opens each image from a path, a file and a stream, and edits it."""
    results = []
    for path in self.paths:
        with path.open("rb") as own_file:
            for source in (path, own_file, io.BytesIO(path.read_bytes())):
                image = Image.open(source)
                image.load()
                image.putpixel((0, 0), (1, 2, 3))
                results.append((image.tobytes(), own_file.closed))
                image.close()
    return results


@pytest.mark.parametrize(
    ("name", "warnings_given"),
    [("_im", 0), ("_exclusive_fp", 0), ("_open", 1), ("im", 1), ("decoderconfig", 1), ("load_end", 1)],
)
def test_images_stay_right_when_pillow_renames(name, warnings_given, warned, tmp_path, monkeypatch):
    paths = [tmp_path / f"image.{suffix}" for suffix in ("jpg", "png", "webp", "tif")]
    for path in paths:
        noise(0).save(path)
    let_files_age()
    dataset = made(edits_and_reads, paths=paths)
    expected = dataset[0]
    if not rename(monkeypatch, name, f"{name}_renamed"):
        pytest.skip("this Pillow does not have the name")
    cached = with_decoders(dataset, new_store(), *PILLOW)
    assert [cached[0], cached[0]] == [expected] * 2
    assert warned() == warnings_given


def test_an_array_is_read_as_usual_when_numpy_hides_its_zip_file(warned, tmp_path):
    np.savez(tmp_path / "a.npz", rows=np.ones(3))
    let_files_age()

    def read(self, index):
        with np.load(tmp_path / "a.npz") as archive:
            file = archive.zip
            archive.zip = types.SimpleNamespace(open=file.open, getinfo=file.getinfo, close=file.close)
            return exactly(archive["rows"])

    dataset = made(read)
    cached = with_decoders(dataset, new_store(), "NumPy's .npz")
    assert [cached[0], cached[0]] == [dataset[0]] * 2
    assert warned() == 1


def test_nothing_is_cached_once_h5py_opens_files_undetected(warned, tmp_path, monkeypatch):
    path = tmp_path / "rows.h5"
    renamed = types.SimpleNamespace(**vars(h5py.h5f))
    monkeypatch.setattr(sys.modules[h5py.File.__init__.__module__], "h5f", renamed)
    monkeypatch.setattr(FILE_WATCHER, "is_detected", {})

    def read(self, index):
        with h5py.File(path) as file:
            return int(file["value"][()])

    cached = Cached(made(read), new_store())
    for value in (1, 2):
        with h5py.File(path, "w") as file:
            file["value"] = value
        assert cached[0] == value
    assert entries_of(cached) == 0
    assert warned() == 1


@pytest.mark.parametrize("package", ["albumentations", "monai", "torchvision"])
def test_a_list_whose_attributes_have_other_names_is_run_whole(package, warned):
    compose = type("Compose", (), {"__module__": package, "__call__": lambda self, number: 2 * number})
    dataset = made(lambda self, i: self.transform(i), transform=compose())
    cached = CachedHead(dataset, new_store(), head="Resize")
    assert [cached[3], cached[3]] == [6, 6]
    assert warned() == 1
