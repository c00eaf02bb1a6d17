"""Several processes share one store, and a kill leaves nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from caches import let_files_age, new_store, noise, while_reading, with_decoders, without_linuxs_calls
from helpers import environment, linux_only, long, run_pasted, workload_with
from PIL import JpegImagePlugin
from torch.utils.data import DataLoader

from loadertune.answer.snippet import snippet_for
from loadertune.remedies.caching.printed_values import pack, unpack
from loadertune.remedies.sample_cache.printed import Cached
from loadertune.results import Settings

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork")]


@pytest.fixture(params=["as it is", "as on a Mac"])
def store(request, monkeypatch):
    """Returns an empty cache, with Linux's system calls or with only those that a Mac has."""
    if request.param == "as on a Mac":
        without_linuxs_calls(monkeypatch)
    return new_store()


def in_a_child(work):
    """Runs `work` in a forked process, and returns that process's pid at once."""
    child = os.fork()
    if child == 0:
        try:
            work()
        finally:
            os._exit(0)
    return child


@pytest.mark.parametrize("writes_before_the_kill", range(4))
def test_a_kill_in_the_middle_of_a_write_harms_no_entry_and_frees_the_lock(writes_before_the_kill, store):
    store.put("before", pack(1))

    def die_while_writing():
        allowed = iter(range(writes_before_the_kill))
        write = store.file.write

        def write_or_die(data, offset):
            if next(allowed, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            write(data, offset)

        store.file.write = write_or_die
        store.put("during", pack(np.ones(9999)))

    assert os.waitpid(in_a_child(die_while_writing), 0)[1] == signal.SIGKILL
    store.put("after", pack(3))
    assert store.get("during") is None
    assert [unpack(store.get(key)) for key in ("before", "after")] == [1, 3]


def test_processes_that_write_at_once_lose_nothing(store):
    def writer(keys):
        return lambda: [store.put(key, pack(np.full(99, key))) for key in keys]

    for child in [in_a_child(writer(range(first, 900, 3))) for first in range(3)]:
        os.waitpid(child, 0)
    assert [unpack(store.get(key))[0] for key in range(900)] == list(range(900))


def test_a_reader_gets_only_its_own_value_from_a_store_that_is_emptied_all_the_time(store):
    """All the values have the same size and checksum, so neither would expose a mix-up."""
    values = [np.roll(np.arange(20_000), key) for key in range(4)]

    def empty_and_fill():
        for turn in range(150):
            with store.file.locked():
                store._clear()
            for key in np.roll(range(4), turn).tolist():
                store.put(key, pack(values[key]))

    child = in_a_child(empty_and_fill)
    outcomes = set()
    has_ended = False
    while not has_ended:
        has_ended = os.waitpid(child, os.WNOHANG)[0] == child
        for key, value in enumerate(values):
            payload = store.get(key)
            if payload is not None:
                outcomes.add(np.array_equal(unpack(payload), value))
    assert outcomes == {True}


class PatchedNames:
    """A dataset whose one sample shows whether the caches' patches are in place."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return os.stat.__name__, "load" in vars(JpegImagePlugin.JpegImageFile)


@pytest.mark.parametrize(
    "wrap", [Cached, lambda dataset, store: with_decoders(dataset, store, "Pillow's JPEG")]
)
def test_a_loader_that_is_forked_during_a_read_has_no_patch(wrap):
    plain = PatchedNames()[0]
    loader = DataLoader(PatchedNames(), None, num_workers=1, multiprocessing_context="fork", collate_fn=tuple)
    with while_reading(lambda dataset: wrap(dataset, new_store())):
        assert PatchedNames()[0] != plain
        assert list(loader) == [plain]


RANK = """\
import sys
from loadertune.remedies.caching.printed_store import open_store
from loadertune.remedies.caching.printed_values import pack
store = open_store(8)
store.put("from the other rank", pack(1))
print("ready", flush=True)
sys.stdin.read()
"""


def test_ranks_of_one_job_share_a_store_that_goes_with_the_last_of_them(monkeypatch):
    from loadertune.remedies.caching.printed_store import open_store

    port = f"test-{os.getpid()}"
    variables = environment(LOCAL_RANK="1", MASTER_PORT=port)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RANK], env=variables, **pipes) as other:
        other.stdout.readline()
        monkeypatch.setenv("LOCAL_RANK", "0")
        monkeypatch.setenv("MASTER_PORT", "another job")
        assert open_store(8).get("from the other rank") is None
        monkeypatch.setenv("MASTER_PORT", port)
        assert open_store(8).get("from the other rank") is not None
        other.kill()
    assert open_store(8).get("from the other rank") is None
    assert not list(Path("/dev/shm").glob("*loader-cache*"))


TWO_EPOCHS = """\
import glob, numpy
from cache_traps import Photos
from shaped import same
dataset = Photos(sorted(glob.glob("*.jpg")), lambda size: numpy.array)
del dataset.make_transform
loader = torch.utils.data.DataLoader(wrap_dataset(dataset), 2, **loader_kwargs)
print(same([*loader, *loader], 2 * [*torch.utils.data.DataLoader(dataset, 2)]))
print(open_store({}).header().entries)"""


AS_ON_A_MAC = "import os\ndel os.memfd_create, os.preadv\n"


@pytest.mark.parametrize(
    ("context", "folder", "prelude"),
    [
        ("fork", None, ""),
        long("fork", "cache", ""),
        long("spawn", None, ""),
        long("forkserver", "cache", ""),
        long("spawn", None, AS_ON_A_MAC),
        long("spawn", "cache", AS_ON_A_MAC),
    ],
)
def test_workers_fill_one_store_of_decoded_photos(context, folder, prelude, tmp_path):
    for number in range(6):
        noise(number).save(tmp_path / f"{number}.jpg")
    let_files_age()
    traits = {"decoders": ["Pillow's JPEG"]}
    workload = workload_with(cache_bytes=8 << 20, cache_dir=folder, traits=traits)
    snippet = prelude + snippet_for(Settings(2, context, remedies=("decoder-cache",)), workload)
    assert run_pasted(snippet, TWO_EPOCHS.format(f"8, {folder!r}"), tmp_path).split() == ["True", "6"]
