"""Tests `loadertune.check(loader)`, called as a user's own tests would call it."""

import logging
import multiprocessing
import pickle
import random
import subprocess
import sys
import tempfile
import threading
from unittest import mock

import hazards
import numpy as np
import pytest
import torch
from helpers import environment, linux_only
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

import loadertune

pytestmark = linux_only
ROWS = 64


class Rows(IterableDataset):
    def __iter__(self):
        return iter(share_of(range(ROWS)))


def share_of(rows):
    """Returns the rows that belong to the present worker, or all of them outside a worker."""
    info = get_worker_info()
    if info is None:
        return rows
    return rows[info.id :: info.num_workers]


class Records(Dataset):
    """Reads numbers from a file that it opens on first use, and then keeps open."""

    def __init__(self, path):
        np.arange(ROWS, dtype="<i8").tofile(path)
        self.path = path
        self.file = None

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        self.file.seek(8 * index)
        return int.from_bytes(self.file.read(8), "little")


class SharedEpoch(Dataset):
    """Keeps its epoch in shared memory, so that `set_epoch` reaches persistent workers."""

    def __init__(self):
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()
        self.stage = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)
        self.stage.value = epoch

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index, int(self.epoch), self.stage.value


class Noise(Dataset):
    """No value comes twice, so nothing shows whether a pickled copy gives the same data."""

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return random.SystemRandom().random()


def forking(dataset, **keywords):
    """Returns a DataLoader with two forked workers and batches of 8."""
    return DataLoader(dataset, 8, num_workers=2, multiprocessing_context="fork", **keywords)


def failure_of(loader, **keywords):
    """Checks a loader that must fail, and returns the DataCheckError."""
    with pytest.raises(loadertune.DataCheckError) as raised:
        loadertune.check(loader, **keywords)
    return raised.value


def codes_of(failure):
    return [finding.code for finding in failure.findings]


def test_a_right_loader_passes_in_silence(capfd):
    result = loadertune.check(forking(Rows()))
    assert result.outcome == "passed"
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err == ""


def test_a_patched_function_is_what_the_workers_get(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "share_of", lambda rows: rows)
    failure = failure_of(forking(Rows()))
    assert isinstance(failure, AssertionError)
    assert codes_of(failure) == ["duplicated-samples"]
    assert str(failure).startswith("Data check failed: duplicated-samples.\n")
    assert pickle.loads(pickle.dumps(failure)).findings == failure.findings


def test_a_file_that_a_read_has_opened_is_found_and_keeps_its_position(tmp_path):
    records = Records(tmp_path / "records")
    records[3]  # This read opens the file, and leaves its position at 32.
    with records.file:
        failure = failure_of(forking(records))
        assert codes_of(failure) == ["shared-handle"]
        assert records.file.tell() == 32


@pytest.mark.long
def test_a_temporary_file_without_a_name_is_shared_too(tmp_path):
    records = Records(tmp_path / "records")
    with tempfile.TemporaryFile(buffering=0) as records.file:
        records.file.write(records.path.read_bytes())
        assert codes_of(failure_of(forking(records))) == ["shared-handle"]


def test_a_loader_in_use_goes_on_as_it_would_have():
    dataset = SharedEpoch()
    dataset.set_epoch(7)
    loader = forking(dataset, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    torch_state = torch.get_rng_state()
    python_state = random.getstate()

    loadertune.check(loader)

    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    rest = list(batches)
    assert torch.cat([indices for indices, _, _ in rest]).tolist() == list(range(8, ROWS))
    _, epochs, stages = rest[-1]
    assert epochs.tolist() == [7] * 8
    assert stages.tolist() == [7] * 8


@pytest.mark.long
def test_local_classes_lambdas_locks_and_mocks_need_no_pickling(caplog):
    class Local(Dataset):
        lock = threading.Lock()
        transform = staticmethod(lambda row: row + 1)

        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            logging.getLogger("data").warning("reading")
            with self.lock:
                return self.transform(np.load(f"missing-{index}.npy"))

    with mock.patch("numpy.load", len):
        result = loadertune.check(forking(Local(), collate_fn=lambda rows: rows))
    assert result.outcome == "passed"
    assert caplog.records == []


@pytest.mark.long
def test_a_parallel_torch_operation_in_the_caller_does_not_hang_the_check():
    class Products(Dataset):
        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            return torch.full((300, 300), float(index)).exp2().sum()

    torch.ones(1000, 1000).exp().sum()
    assert loadertune.check(forking(Products())).outcome == "passed"


@pytest.mark.long
def test_a_late_curriculum_does_not_reach_persistent_workers():
    class Curriculum(hazards.SetEpoch):
        def load(self, i):
            return i, self.epoch > 5

    failure = failure_of(forking(Curriculum(), persistent_workers=True))
    assert codes_of(failure) == ["stale-epoch"]


@pytest.mark.long
def test_what_cannot_be_verified_fails_unless_it_is_allowed():
    loader = DataLoader(Noise(), 8, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    assert codes_of(failure_of(loader)) == ["unverified"]
    assert loadertune.check(loader, allow="unverified").allowed == ("unverified",)


@pytest.mark.long
def test_a_bare_dataset_takes_a_count_and_a_collate_function():
    failure = failure_of(hazards.Unsharded(), workers=3, collate_fn=lambda rows: rows)
    assert "3 workers gave 1,536 samples" in str(failure)


@pytest.mark.long
def test_a_lambda_fails_under_the_rules_of_windows():
    loader = DataLoader(hazards.Lambda(), 8, num_workers=1)
    assert codes_of(failure_of(loader, like="windows")) == ["not-picklable"]


@pytest.mark.long
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_the_callers_own_workers_still_start_afterwards(context):
    loader = DataLoader(TensorDataset(torch.arange(ROWS)), 8, num_workers=1, multiprocessing_context=context)
    assert len(list(loader)) == 8
    loadertune.check(loader)
    assert len(list(loader)) == 8


@pytest.mark.long
def test_a_thread_pool_is_a_problem_only_for_forked_workers():
    dataset = hazards.Pool()
    assert loadertune.check(DataLoader(dataset, 8)).outcome == "passed"
    (hang,) = failure_of(forking(dataset)).findings
    assert hang.code == "hang"
    assert "no workers" not in hang.message


@pytest.mark.long
def test_a_script_without_a_main_guard_is_not_run_again(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("import loadertune\nloadertune.check(list(range(20)), like='windows')\n")
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True, text=True)
    assert "Data check failed: no-main-guard." in done.stderr


USERS_TESTS = """
import loadertune
from torch.utils.data import DataLoader, IterableDataset

class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(40))

def test_one_worker():
    loadertune.check(DataLoader(Unsplit(), num_workers=1))

def test_two_workers():
    loadertune.check(DataLoader(Unsplit(), num_workers=2))
"""


@pytest.mark.long
@pytest.mark.parametrize("import_mode", ["prepend", "append", "importlib"])
def test_pytest_shows_the_failure_at_the_users_line(tmp_path, import_mode):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_data.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", f"--import-mode={import_mode}", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout
    assert "2 workers gave 80 samples" in done.stdout
    assert "api.py" not in done.stdout
