"""Tests that `loadertune run` measures a script's step, other time and memory correctly in awkward cases."""

import shutil

import pytest
from helpers import ROOT, first_run, linux_only, tuned

pytestmark = [pytest.mark.long, linux_only]

# This script spends 2 s on validation in each epoch, and then 0.5 s as if it saved a checkpoint.
SAVES_SLOWLY = """\
import time, torch
from torch.utils.data import DataLoader
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
training = DataLoader(range(640), 8, shuffle=True)
validation = DataLoader(range(20), 1)
for epoch in range(5):
    for batch in training:
        (weight * batch).sum().backward()
        optimizer.step()
        time.sleep(0.05)
    for batch in validation:
        time.sleep(0.1)
    time.sleep(0.5)
"""

# This script holds a tensor of 700 MB, which spawned workers would not get.
HOLDS_A_MODEL = """\
import time, torch
from torch.utils.data import DataLoader, Dataset
class Remote(Dataset):
    def __len__(self):
        return 4000
    def __getitem__(self, index):
        time.sleep(0.01)
        return index
if __name__ == "__main__":
    frozen = torch.ones(175_000_000)
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.0)
    loader = DataLoader(Remote(), 4, shuffle=True)
    for epoch in range(20):
        for batch in loader:
            (weight * batch).sum().backward()
            optimizer.step()
            time.sleep(0.02)
"""

# This script's step runs for 0.2 s on an imitated device, while the loader takes 0.1 s for the next batch.
QUEUES_ITS_STEP = """\
import time, torch
from torch.utils.data import DataLoader, Dataset
class Queue:
    done_at = 0.0
    def device_count(self):
        return 1
    def synchronize(self, device=None):
        time.sleep(max(0.0, self.done_at - time.monotonic()))
class Remote(Dataset):
    def __len__(self):
        return 200
    def __getitem__(self, index):
        time.sleep(0.1)
        return index
torch.meta = Queue()
optimizer = torch.optim.SGD([torch.ones(1, device="meta", requires_grad=True)], lr=0.1)
loader = DataLoader(Remote(), shuffle=True)
for epoch in range(10):
    for batch in loader:
        torch.meta.synchronize()
        optimizer.step()
        torch.meta.done_at = time.monotonic() + 0.2
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_repeated_compilation_is_not_counted_as_the_step_so_a_slow_loader_gets_workers(folder):
    shutil.copy(ROOT / "tests" / "scripts" / "compiles.py", "train.py")
    _, result = tuned(folder, "run", "--contexts", "fork", "--max-workers", 4, "train.py")
    assert result.workload.step_seconds < 1
    assert result.recommendation.settings.num_workers > 1
    assert result.gain.real_steps


def test_the_first_run_sees_the_time_outside_the_tuned_loaders(folder):
    (folder / "train.py").write_text(SAVES_SLOWLY)
    found = first_run()
    assert min(found.epoch_ends) >= 0.5
    validation_was_tuned = len(found.tuned) > 1
    if not validation_was_tuned:
        assert found.untuned_seconds >= 20 * 0.1


def test_loading_that_a_device_hides_is_left_alone(folder):
    (folder / "train.py").write_text(QUEUES_ITS_STEP)
    _, result = tuned(folder, "run", "--contexts", "fork", "--max-workers", 2, "train.py")
    assert result.workload.step_overlap_seconds > result.workload.step_seconds / 2
    assert result.recommendation.settings.num_workers == 0


def test_a_models_memory_does_not_rule_spawned_workers_out(folder):
    (folder / "train.py").write_text(HOLDS_A_MODEL)
    _, result = tuned(folder, "run", "--like", "macos", "--max-memory", "2.3GB", "train.py")
    assert result.workload.residence.unpickled < 300 << 20
    assert result.recommendation.settings.num_workers >= 2
