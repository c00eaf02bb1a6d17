"""The store and the values in it, within one process."""

import errno
import os
import stat
import sys

import numpy as np
import pytest
import torch
from caches import exactly, new_store, noise, skip_without_a_cache, without_linuxs_calls
from helpers import linux_only
from hypothesis import given, settings
from hypothesis import strategies as st

from loadertune.remedies.caching import printed_shared_file, printed_store
from loadertune.remedies.caching.printed_store import open_store
from loadertune.remedies.caching.printed_values import pack, unpack


@pytest.fixture(autouse=True, params=["as it is", "as on a Mac"])
def system(request, monkeypatch):
    """Runs each test twice: with Linux's system calls, and with only those that a Mac has."""
    skip_without_a_cache()
    if request.param == "as on a Mac":
        without_linuxs_calls(monkeypatch)


def offer(store, key, value):
    """Does what a cache does with a key, and returns True if it was a hit."""
    payload = store.get(key)
    if payload is not None:
        assert unpack(payload) == value
        return True
    if store.accepts(key):
        store.put(key, pack(value))
    return False


def hits_in_an_epoch(store, keys):
    """Offers the store a value of 100 kB for each key, and returns how many were hits."""
    hits = 0
    for key in keys:
        value = repr(key).encode().ljust(100_000)
        if offer(store, key, value):
            hits += 1
    return hits


def size_of(store):
    """Returns the size of the store's file in bytes."""
    return os.fstat(store.file.file.fileno()).st_size


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    dtype=st.sampled_from(["u1", "f4", ">i2", "?", "c8", "M8[s]", "U3"]),
    order=st.permutations(range(3)),
    shape=st.tuples(*[st.integers(1, 4)] * 3),
    steps=st.tuples(*[st.sampled_from([1, 1, 2, -1, -2])] * 3),
)
def test_an_array_comes_back_with_its_dtype_and_strides(dtype, order, shape, steps):
    whole = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    view = whole.transpose(order)[:: steps[0], :: steps[1], :: steps[2]]
    assert exactly(unpack(pack(view))) == exactly(view)


@pytest.mark.parametrize(
    "value",
    [
        torch.rand(4, 5, 3).permute(2, 0, 1),
        torch.rand(4, 5, 1).permute(2, 0, 1),
        torch.rand(3, 9, 9)[:, 2:5, 1:4],
        torch.rand(1, 4).expand(3, 4),
        torch.rand(2, 3).bfloat16().T,
        torch.tensor(3),
        torch.empty(0, 4),
        np.array(1.5),
        np.frombuffer(b"abcd", np.uint8),
        np.broadcast_to(np.arange(3), (2, 3)),
        *(noise(0, mode=mode) for mode in ("RGB", "L", "P", "1", "F", "RGBA", "CMYK")),
        {"boxes": [np.ones((2, 4))], "name": "cat", "pair": (1, None)},
    ],
)
def test_a_value_comes_back_exactly(value):
    assert exactly(unpack(pack(value))) == exactly(value)


def test_an_image_whose_palette_would_change_is_refused():
    with pytest.raises(ValueError, match="palette"):
        pack(noise(0, mode="RGBA").quantize())


def test_every_hit_is_a_private_copy():
    store = new_store()
    store.put("key", pack(torch.ones(5)))
    unpack(store.get("key")).zero_()
    assert unpack(store.get("key")).tolist() == [1] * 5


def test_keys_that_share_a_bucket_keep_their_own_values():
    store = new_store(1)
    for number in range(3000):
        store.put(number, pack(number))
    assert [unpack(store.get(number)) for number in range(3000)] == list(range(3000))


def test_a_full_store_keeps_what_it_has_and_stays_within_its_size():
    store = new_store(1)
    hits = [hits_in_an_epoch(store, range(100)) for _ in range(4)]
    assert hits == [0, 10, 10, 10]
    assert size_of(store) <= 1 << 20


def test_a_full_store_of_stale_entries_starts_again():
    store = new_store(1)
    hits_in_an_epoch(store, range(20))
    hits = [hits_in_an_epoch(store, range(100, 120)) for _ in range(5)]
    assert hits[-1] == 10


def test_a_file_that_is_read_twice_in_a_row_does_not_empty_the_store():
    store = new_store(1)
    twice = [key for key in range(40) for _ in range(2)]
    hits_in_an_epoch(store, twice)
    assert hits_in_an_epoch(store, range(40)) == 10


def test_an_entry_that_is_damaged_is_a_miss():
    store = new_store()
    store.put("key", pack(np.ones(9000)))
    store.file.write(bytes(4096), store.first_entry + 8192)
    assert store.get("key") is None


def test_an_entry_that_is_overwritten_while_it_is_read_is_a_miss(monkeypatch):
    store = new_store()
    store.put("key", pack(np.arange(9000)))
    read_into = store.file.read_into

    def overwrite_first(memory, offset):
        if len(memory) > 9000:
            store._clear()
            store.put("other", pack(np.arange(9000)[::-1].copy()))
        return read_into(memory, offset)

    monkeypatch.setattr(store.file, "read_into", overwrite_first)
    assert store.get("key") is None


def test_a_torn_read_is_a_miss_even_if_it_has_the_right_sum(monkeypatch):
    """The entry is written again as it was, so that only the generation shows what happened between."""
    store = new_store()
    rows = np.arange(9000)
    store.put("key", pack(rows))
    read_into = store.file.read_into

    def read_amid_two_overwrites(memory, offset):
        if len(memory) < 9000:
            return read_into(memory, offset)
        store._clear()
        store.put("other", pack(rows[::-1].copy()))
        count = read_into(memory, offset)
        store._clear()
        store.put("key", pack(rows))
        return count

    monkeypatch.setattr(store.file, "read_into", read_amid_two_overwrites)
    assert store.get("key") is None


def test_a_hit_outlives_the_emptying_of_the_store():
    store = new_store()
    store.put("key", pack(torch.ones(9000)))
    hit = unpack(store.get("key"))
    store._clear()
    store.put("key", pack(torch.zeros(9000)))
    store.get("key")
    assert hit.tolist() == [1] * 9000


def test_no_file_is_closed_while_a_lock_is_held():
    store = new_store()
    other = new_store()
    file = other.file.file
    with store.file.locked():
        del other
        assert not file.closed
    del store
    assert file.closed


def test_a_file_system_without_locks_gives_only_misses(monkeypatch):
    store = new_store()
    offer(store, "key", 1)

    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", refuse)
    assert not offer(store, "key", 1)


@linux_only
@pytest.mark.parametrize("writes_that_succeed", range(4))
def test_a_full_disk_costs_only_the_entry_that_did_not_fit(writes_that_succeed, tmp_path, monkeypatch):
    store = open_store(8, str(tmp_path))
    store.put("before", pack(1))
    allowed = iter(range(writes_that_succeed))
    pwrite = os.pwrite

    def fill_up(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fill_up)
        store.put("during", pack(2))
    store.put("after", pack(3))
    assert store.get("during") is None
    assert [unpack(store.get(key)) for key in ("before", "after")] == [1, 3]


def test_a_store_leaves_room_on_the_disk(tmp_path, monkeypatch):
    store = open_store(8, str(tmp_path))
    monkeypatch.setattr(printed_shared_file, "SPARE_DISK_BYTES", 1 << 60)
    assert not offer(store, "key", 1)
    assert not offer(store, "key", 1)


def test_a_store_in_a_folder_serves_the_next_run(tmp_path):
    offer(open_store(8, str(tmp_path)), "key", 1)
    assert offer(open_store(8, str(tmp_path)), "key", 1)


def test_the_next_run_starts_afresh_with_a_smaller_size(tmp_path):
    hits_in_an_epoch(open_store(8, str(tmp_path)), range(50))
    assert size_of(open_store(1, str(tmp_path))) <= 1 << 20


def test_the_next_run_starts_afresh_after_a_package_is_installed(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    offer(open_store(8, str(tmp_path)), "key", 1)
    os.utime(packages, (1, 1))
    assert not offer(open_store(8, str(tmp_path)), "key", 1)


def test_the_loaders_of_a_process_share_one_store():
    store = open_store(8)
    assert open_store(8) is store
    del store
    assert not printed_store.OPEN_STORES


@linux_only
def test_the_folder_and_the_file_are_private(tmp_path):
    folder = tmp_path / "cache"
    open_store(8, str(folder))
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


def open_to_others(path, other):
    """Puts a file that anyone may write at `path`."""
    path.write_bytes(b"theirs")
    path.chmod(0o666)


@linux_only
@pytest.mark.parametrize(
    "plant",
    [open_to_others, lambda path, other: path.symlink_to(other), lambda path, other: os.link(other, path)],
)
def test_a_file_that_is_not_private_to_the_user_is_left_alone(plant, tmp_path):
    other = tmp_path / "other"
    other.write_bytes(b"theirs")
    other.chmod(0o600)
    path = tmp_path / f"loader-cache-{os.getuid()}"
    plant(path, other)
    with pytest.warns(UserWarning, match="The cache is off"):
        assert open_store(8, str(tmp_path)) is None
    assert path.read_bytes() == b"theirs"
