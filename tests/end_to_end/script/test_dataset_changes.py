"""Tests `loadertune run` on scripts that change their dataset, or read samples from it themselves."""

import textwrap

import pytest
from changing_scripts import HEAD, LOOP
from helpers import cli, first_run, linux_only, paste_into, run_script

from loadertune.results.workload import OwnReads

STEP = """
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1)
def step(): optimizer.step()
EPOCHS = 40
"""


def script(between, within):
    """Returns a training script that runs one statement between its epochs, and another after each step.

    At its end it prints the size of the last images, and how far the last label is behind the dataset's.
    """
    body = LOOP.format(between=between, within=within)
    body += "print(images.shape[1], photos.labels[-1] - int(labels[-1]))"
    main_block = 'if __name__ == "__main__":\n' + textwrap.indent(body, "    ")
    return HEAD + STEP + main_block


def test_run_finds_a_late_change_even_with_no_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script("if epoch == 30: photos.harden()", "pass"))
    findings = first_run(measures_step=False).training.findings
    assert findings[0].code == "dataset-changes"


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("between", "within", "flags", "has_workers", "printed"),
    [
        ("if epoch == 30: photos.harden()", "pass", (), True, "8 0"),
        ("pass", "photos.labels = [label + 1 for label in photos.labels]", (), False, "4 1"),
        ("if epoch == 30: photos.harden()", "pass", ("--allow", "dataset-changes"), True, "4 0"),
    ],
)
def test_the_pasted_answer_delivers_the_changed_data_unless_allowed(
    between, within, flags, has_workers, printed, tmp_path
):
    without_a_cache = script(between, within).replace("self.cache[i] = i", "pass")
    (tmp_path / "train.py").write_text(without_a_cache)
    done = cli("run", "--max-workers", 4, "--contexts", "fork", *flags, "train.py", cwd=tmp_path)
    assert "dataset-changes" in done.stderr
    answer_has_workers = '"num_workers": 0' not in done.stdout
    assert answer_has_workers == has_workers, done.stderr
    paste_into(tmp_path / "train.py", done.stdout, "num_workers=0")
    assert run_script(tmp_path / "train.py").strip() == printed


ROLLOUTS = """\
import torch
class Rollouts(torch.utils.data.Dataset):
    def __init__(self, policy): self.policy = policy
    def __len__(self): return 64
    def __getitem__(self, i): return self.policy(torch.ones(2)).detach()
policy = torch.nn.Linear(2, 2)
rollouts, optimizer = Rollouts(policy), torch.optim.SGD(policy.parameters(), 0.0)
for epoch in range(20):
    for states in torch.utils.data.DataLoader(rollouts, 8):
        policy(states).sum().backward()
        optimizer.step()
    if epoch % 5 == 4: print(rollouts[0])
"""


def test_run_names_the_step_that_trains_a_held_model_and_the_line_that_reads_a_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(ROLLOUTS)
    training = first_run().training
    assert training.findings[0].message.startswith("train.py:11 changes `policy`")
    assert training.own_reads == OwnReads("any-time", "train.py:12", is_sure=True)


RECORDS = """\
import time, torch
class Records(torch.utils.data.Dataset):
    file = None
    def __len__(self): return 256
    def __getitem__(self, i):
        self.file = self.file or open("records.bin", "rb", buffering=0)
        self.file.seek(i)
        time.sleep(0.004)
        return i, int.from_bytes(self.file.read(1), "big")
if __name__ == "__main__":
    data, wrong = Records(), 0
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1)
    loader = torch.utils.data.DataLoader(data, 8, num_workers=0)
    for epoch in range(8):
        {in_epoch}
        for indices, records in loader:
            optimizer.step()
            wrong += int((indices != records).sum())
        if epoch % 5 == 4: data[0]
    print(wrong)
"""


@linux_only
@pytest.mark.long
@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_the_pasted_answer_survives_a_late_read_by_the_script(is_rebuilt, tmp_path):
    in_epoch = "loader = torch.utils.data.DataLoader(data, 8, num_workers=0)" if is_rebuilt else "pass"
    (tmp_path / "train.py").write_text(RECORDS.format(in_epoch=in_epoch))
    (tmp_path / "records.bin").write_bytes(bytes(range(256)))
    done = cli("run", "--max-workers", 4, "--step-time", "1ms", "train.py", cwd=tmp_path)
    assert "fork-after-read" in done.stderr
    assert '"num_workers": 0' not in done.stdout, done.stderr
    assert ("(own-files)" in done.stderr) == is_rebuilt, done.stderr
    paste_into(tmp_path / "train.py", done.stdout, "num_workers=0")
    assert run_script(tmp_path / "train.py").strip() == "0"


@linux_only
@pytest.mark.long
def test_a_targets_setter_rules_out_persistence_under_the_rules_of_another_platform(tmp_path):
    (tmp_path / "crops.py").write_text(HEAD)
    done = cli("crops:photos", "--like", "macos", "--budget", "10s", cwd=tmp_path)
    assert "`harden` at crops.py" in done.stderr
    assert '"persistent_workers": True' not in done.stdout
