"""The printed cache gives the plain values after any change, and goes on serving samples otherwise."""

import copy
import os
import pickle
import random
import sqlite3
import threading
import time

import changing
import h5py
import numpy as np
import pytest
import torch
from caches import entries_of, new_store
from changing import CHANGES, LENGTH, OTHER_CHANGES, TRANSFORM_CHANGES, Changing, Scale, remembered
from dataset_traits import made, traits
from helpers import linux_only
from shaped import same
from torch.utils.data import DataLoader, Subset

from loadertune.remedies.caching import printed_files, printed_versions
from loadertune.remedies.parallel_start.printed import SentAtOnce
from loadertune.remedies.printed_guard import parts_of
from loadertune.remedies.sample_cache.printed import Cached, Keys
from loadertune.remedies.sample_cache.printed_heads import CachedHead
from loadertune.remedies.sample_cache.probe import native_reads
from loadertune.remedies.threads.printed import Threaded

WRAPPERS = {
    "whole": lambda dataset: Cached(dataset, new_store()),
    "reads": lambda dataset: CachedHead(dataset, new_store()),
    "threads": lambda dataset: Threaded(Cached(dataset, new_store()), 4),
}


@pytest.fixture(autouse=True)
def keys_are_always_made(monkeypatch):
    """Makes the cache hash every batch. On a slow machine it would skip some, and read more samples."""
    monkeypatch.setattr(Keys, "is_worth_it", lambda self, samples: True)
    remembered.cache_clear()


def epoch(dataset):
    return list(DataLoader(dataset, 4))


def filled(wrapper, dataset):
    """Returns the dataset in one of WRAPPERS, with its cache filled and its count of reads reset."""
    dataset[0]  # This fills the dataset's own memo.
    wrapped = WRAPPERS[wrapper](dataset)
    epoch(wrapped)
    dataset.count_reads()
    return wrapped


@pytest.mark.parametrize(
    ("wrapper", "change"),
    [
        *(("whole", change) for change in CHANGES),
        *(("reads", change) for change in ("deep-argument", "replaced", "label", "module", "file-rewritten")),
        *(("threads", change) for change in ("replaced", "array", "file-rewritten", "file-created")),
    ],
)
def test_after_a_change_samples_are_read_again_and_then_served(wrapper, change, tmp_path, monkeypatch):
    dataset = Changing(tmp_path)
    before = epoch(dataset)
    wrapped = filled(wrapper, dataset)
    epoch(wrapped)
    assert dataset.count_reads() == 0

    changed_through = wrapped if wrapper == "threads" else dataset
    CHANGES[change](changed_through, monkeypatch)
    delivered = epoch(wrapped)
    assert same(delivered, epoch(dataset))
    assert not same(delivered, before)

    epoch(wrapped)
    dataset.count_reads()
    assert same(epoch(wrapped), delivered)
    assert dataset.count_reads() == 0


@pytest.mark.parametrize("change", ["deep-argument", "appended", "replaced"])
def test_what_is_read_before_the_transform_outlives_a_change_to_it(change, tmp_path, monkeypatch):
    dataset = Changing(tmp_path)
    wrapped = filled("reads", dataset)
    TRANSFORM_CHANGES[change](dataset, monkeypatch)
    epoch(wrapped)
    assert dataset.count_reads() == 0


def test_a_change_between_two_samples_is_seen(tmp_path, monkeypatch):
    dataset = Changing(tmp_path)
    wrapped = filled("whole", dataset)
    wrapped[2]
    OTHER_CHANGES["label"](dataset, monkeypatch)
    assert same(wrapped[3], dataset[3])


def test_the_globals_of_a_decorated_special_method_count(monkeypatch):
    class Shifted:
        __call__ = staticmethod(changing.with_offset)

    cached = Cached(made(lambda self, i: self.shift(i), shift=Shifted()), new_store())
    assert cached[1] == 1
    monkeypatch.setattr(changing, "OFFSET", 2)
    assert cached[1] == 3


def test_a_transform_may_be_taken_away():
    dataset = made(lambda self, i: self.transform(i) if self.transform else i, transform=Scale(2))
    cached = CachedHead(dataset, new_store())
    assert cached[3] == 6
    dataset.transform = None
    assert cached[3] == 3


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_samples_that_turn_random_are_not_kept(draw):
    dataset = made(lambda self, i: i + (self.noise and draw()), noise=0)
    cached = Cached(dataset, new_store())
    cached[3]
    dataset.noise = 1
    assert cached[3] != cached[3]


def test_a_transform_that_the_checks_did_not_see_turns_the_cache_off():
    dataset = made(lambda self, i: self.transform(i), transform=Scale(1))
    cached = Cached(dataset, new_store(), checked=" ".join(parts_of(dataset)))
    cached[3]
    dataset.transform = lambda i: np.random.default_rng().random()
    with pytest.warns(UserWarning, match="did not see .*default_rng"):
        assert cached[3] != cached[3]


def test_an_object_whose_changes_cannot_be_seen_turns_the_cache_off():
    dataset = made(lambda self, i: next(self.values), values=(value for value in range(9)))
    cached = Cached(dataset, new_store())
    with pytest.warns(UserWarning, match="a native generator"):
        assert [cached[0], cached[0]] == [0, 1]


def test_a_file_is_never_trusted_within_one_tick_of_its_clock(tmp_path):
    path = tmp_path / "label"
    path.write_text("1")
    version = printed_versions.settled_version_of(path)
    assert time.time_ns() - version[0] >= printed_versions.TICK * 1e9


def test_a_fresh_file_with_times_in_whole_seconds_has_no_version(tmp_path, monkeypatch):
    path = tmp_path / "label"
    path.write_text("1")
    os.utime(path, (1000, 1000))
    monkeypatch.setattr(time, "time_ns", lambda: 1001 * 10**9)
    assert printed_versions.settled_version_of(path) is None


@pytest.mark.parametrize(("thread", "is_noted"), [("helper", True), ("QueueFeederThread", False)])
def test_files_count_if_a_thread_may_have_used_them_for_the_read(thread, is_noted, tmp_path):
    other = threading.Thread(target=lambda: os.stat(tmp_path), name=thread)
    with printed_files.FILE_WATCHER.watching() as files:
        other.start()
        other.join()
    assert ((str(tmp_path), False) in files.versions) == is_noted


def test_nothing_stays_patched_after_a_read_that_fails(tmp_path):
    before = os.stat
    with pytest.raises(FileNotFoundError):
        Cached(made(lambda self, i: self.path.read_text(), path=tmp_path / "gone"), new_store())[0]
    assert os.stat is before


def write_hdf5(path, value):
    """Replaces the file at `path` with a new HDF5 file whose rows all hold this value."""
    with h5py.File(path.with_suffix(".draft"), "w") as file:
        file["rows"] = np.full(200, value)
    path.with_suffix(".draft").replace(path)


def opens_hdf5(self, i):
    with h5py.File(self.path) as file:
        return int(file["rows"][i])


def test_a_file_that_h5py_opens_is_watched(tmp_path):
    dataset = made(opens_hdf5, path=tmp_path / "rows.h5")
    write_hdf5(dataset.path, 1)
    cached = Cached(dataset, new_store())
    assert cached[0] == 1
    assert entries_of(cached) == 1
    write_hdf5(dataset.path, 2)
    assert cached[0] == 2


def seeks(self, i):
    self.rows.seek(i)
    return self.rows.read(1)[0]


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda path: path.open("rb", buffering=0), seeks),
        (lambda path: np.memmap(path, mode="r")[5:], lambda self, i: int(self.rows[i])),
    ],
)
def test_a_file_that_the_dataset_holds_open_is_watched(hold, read, tmp_path):
    path = tmp_path / "rows"
    path.write_bytes(bytes(400))
    cached = Cached(made(read, rows=hold(path)), new_store())
    assert cached[0] == 0
    assert entries_of(cached) == 1
    with path.open("r+b") as file:
        file.write(bytes([7] * 400))
    assert cached[0] == 7


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
@pytest.mark.parametrize(
    "wrap", [*WRAPPERS.values(), lambda dataset: SentAtOnce(Cached(dataset, new_store()))]
)
def test_a_deep_copy_is_independent_of_its_original(duplicate, wrap, tmp_path):
    dataset = Changing(tmp_path)
    dataset.transform = Scale(1)
    wrapped = wrap(Subset(dataset, range(LENGTH)))
    before = epoch(wrapped)
    other = duplicate(wrapped)
    assert same(epoch(other), before)
    other.dataset.tensor += 1
    assert not same(epoch(other), before)
    assert same(epoch(wrapped), before)


def test_a_key_that_takes_longer_than_the_reads_is_skipped_for_a_while(monkeypatch):
    monkeypatch.undo()
    keys = Keys(None)
    keys.seconds = 0.1
    keys.sample_seconds = 0.01
    assert keys.is_worth_it(samples=32)
    assert not keys.is_worth_it(samples=1)
    assert any(keys.is_worth_it(samples=1) for _ in range(1000))


def queries(self, i):
    return sqlite3.connect(":memory:").execute("SELECT 1").fetchone()


def fills_its_labels(self, i):
    self.labels[i] = i
    return i


def maps_in_silence(self, i):
    """Serves as a `__getitem__` that maps a file in native code, which the cache cannot detect."""
    return torch.UntypedStorage.from_file(str(self.path), False, 8)[0]


def reads_in_silence(self, i):
    """Serves as a `__getitem__` that reads one file openly, and another in native code."""
    with open(self.path, "rb") as file:
        file.read(1)
    return torch._C.PyTorchFileReader(self.archive).get_all_records()


@pytest.mark.parametrize(
    ("read", "why"),
    [
        (queries, "sqlite3.connect"),
        (fills_its_labels, "`labels`"),
        (lambda self, i: self.reader.read_parquet(i) if i == 199 else i, "`read_parquet`"),
        pytest.param(maps_in_silence, "native code", marks=linux_only),
        pytest.param(reads_in_silence, "native code", marks=linux_only),
        (opens_hdf5, ""),
        (lambda self, i: self.path.read_bytes(), ""),
        (lambda self, i: np.fromfile(self.path, np.uint8), ""),
        (lambda self, i: np.array(np.memmap(self.path, mode="r")), ""),
        (lambda self, i: torch.load(self.archive), ""),
    ],
)
def test_a_cache_is_offered_only_where_every_change_would_be_seen(read, why, tmp_path):
    dataset = made(read, path=tmp_path / "rows.h5", archive=str(tmp_path / "rows.pt"), labels=[0] * 200)
    write_hdf5(dataset.path, 1)
    torch.save(torch.ones(3), dataset.archive)
    objection = traits(dataset)["against_cache"]
    assert why in objection
    assert bool(objection) == bool(why), objection


def test_a_held_hdf5_file_may_be_cached_and_a_held_database_may_not(tmp_path):
    write_hdf5(tmp_path / "rows.h5", 1)
    with h5py.File(tmp_path / "rows.h5") as file:
        assert traits(made(lambda self, i: self.rows[i], rows=file["rows"]))["against_cache"] == ""
    dataset = made(lambda self, i: i, database=sqlite3.connect(":memory:"))
    assert "a native Connection" in traits(dataset)["against_cache"]


def test_where_reads_cannot_be_observed_an_unknown_package_rules_the_cache_out(monkeypatch):
    monkeypatch.setattr(native_reads, "can_be_observed", lambda: False)
    assert "`pytest`" in traits(made(lambda self, i: pytest.__version__))["against_cache"]
    assert traits(made(lambda self, i: np.ones(2)))["against_cache"] == ""
