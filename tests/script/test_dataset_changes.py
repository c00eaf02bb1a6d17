"""Scripts that change their dataset, and look-alikes that do not."""

import re
import runpy
import textwrap
import types

import pytest
from helpers import cli, first_run, linux_only, paste_into, run_script
from torch.utils import data

from loadertune.results import Settings
from loadertune.script.inside import loops
from loadertune.script.inside.changes.watcher import ChangeWatcher

HEAD = """\
import argparse, time, torch
SCALE = 1
MODE, STAGE = 'plain', 1
class Resize:
    def __init__(self): self.size = 8
    def __call__(self, row): return torch.ones(self.size) * SCALE
    def grow(self): self.size *= 2
class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.steps, self.labels, self.name = [Resize()], list(range(128)), "photos"
        self.config = {"gain": 1, "step": 0}
        self.level, self.cache, self.reads = torch.tensor(0).share_memory_(), {}, 0
    def __len__(self): return 128
    def __getitem__(self, i):
        time.sleep(0.002)
        self.reads += 1
        self.cache[i] = i
        return self.steps[0](i) * self.config["gain"] + self.level, self.labels[i]
    def harden(self): self.steps[0].grow()
    def describe(self): return f"{self.name} {len(self.labels)}"
def schedule(loader, size): loader.dataset.steps[0].size = size
def refresh(table, label): table[:] = [label] * 128
def adapt(epoch):
    if epoch > 9: photos.steps[0].size += 1
def advance():
    global STAGE
    STAGE, args.late = 2, True
def rescale():
    global SCALE
    SCALE = 2
args, photos = argparse.Namespace(size=1, relabels=False, late=False), Photos()
photos.steps[0].size = 4
config, labels_now = photos.config, photos.labels
loader = torch.utils.data.DataLoader(photos, 8, num_workers=0)
"""
LOOP = """\
for epoch in range(EPOCHS):
    {between}
    for images, labels in loader:
        step()
        {within}
"""


def watched(between, within, folder, epochs):
    """The finding after so many real epochs."""
    path, made = folder / "train.py", []
    path.write_text(HEAD.replace("time.sleep(0.002)", "") + LOOP.format(between=between, within=within))
    used = types.SimpleNamespace(iterations=1, keeps_its_iterator=False)

    def watch(base):
        class Watched(base):
            def __iter__(self):
                batches = super().__iter__()
                for number in range(3):
                    made and made[0].batch_wanted(within_an_epoch=number > 0)
                    batch = next(batches)
                    made and made[0].batch_made()
                    yield batch
                made[0].batch_wanted(within_an_epoch=True)

        return Watched

    def step():
        stack = [
            (frame, line) for frame, line in loops.current_stack() if frame.f_code.co_filename == str(path)
        ]
        if not made:
            made.append(ChangeWatcher(used, stack[0][0].f_globals["loader"], loops.loops_in(stack), False))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "DataLoader", watch(data.DataLoader))
        runpy.run_path(str(path), {"step": step, "EPOCHS": epochs}, "__main__")
    return made[0].finding(str(folder), is_training=True), path.read_text().splitlines()


@pytest.mark.parametrize("epochs", [1, 3], ids=["read", "seen"])
@pytest.mark.parametrize(
    ("change", "name", "line"),
    [
        ("photos.steps[0].size = 16", "size", "size = 16"),
        ("loader.dataset.labels[3] += 1", "labels", "labels[3]"),
        ("photos.labels.append(0)", "labels", "append"),
        ("setattr(photos.steps[0], 'size', 16)", "size", "setattr"),
        ("photos.harden()", "size", "photos.harden()"),
        ("schedule(loader, 16)", "size", "def schedule"),
        ("refresh(photos.labels, 1)", "labels", "def refresh"),
        ("labels_now[0] = 5", "labels", "labels_now[0]"),
        ("config['gain'] = 2", "config", "config['gain']"),
        ("SCALE = 2", "SCALE", "if epoch"),
        ("rescale()", "SCALE", "    SCALE = 2"),
    ],
)
def test_a_change_between_epochs_rules_out_persistence_and_names_its_line(
    change, name, line, epochs, tmp_path
):
    finding, lines = watched(f"if epoch == 2: {change}", "pass", tmp_path, epochs)
    number = int(re.match(r"train.py:(\d+)", finding.message)[1])
    assert (finding.code, f"`{name}`" in finding.message, line in lines[number - 1]) == (
        "dataset-changes",
        True,
        True,
    )
    assert [finding.rules_out(Settings(2, "fork", persistent)) for persistent in (False, True)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    "change",
    [
        "photos.labels = [label + 1 for label in photos.labels]",
        "if epoch > 9: photos.labels[0] = 1",
        "adapt(epoch)",
        "if MODE == 'plain' and epoch > 9: photos.labels[0] = 1",
        "if args.relabels or epoch > 9: photos.labels[0] = 1",
        "if STAGE > 1: photos.labels[0] = 1",
        "if args.late: photos.labels[0] = 1",
        "if photos.reads > 999: photos.labels[0] = 1",
        "getattr(photos, 'lab' + 'els').reverse()",
    ],
)
def test_a_change_within_an_epoch_rules_out_workers(change, tmp_path):
    finding, _ = watched("pass", change, tmp_path, epochs=1)
    assert (finding.rules_out(Settings(1, "fork")), finding.rules_out(Settings())) == (True, False)


def test_of_two_changes_the_one_that_rules_out_more_is_named(tmp_path):
    finding, _ = watched("photos.harden()", "if epoch > 9: photos.labels[0] = 1", tmp_path, epochs=3)
    assert "`labels`, which samples depend on, within an epoch" in finding.message


@pytest.mark.parametrize(
    "harmless",
    [
        "args.size += 1",
        "photos.name = str(epoch)",
        "photos.level.fill_(epoch)",
        "photos.describe()",
        "config['step'] += 1",
        "photos.config['step'] += 1",
        "refresh([], 1)",
        "if MODE in ('relabels', 'both'): photos.labels[0] = 1",
        "if epoch > 9 and args.relabels: photos.harden()",
        "if not MODE: adapt(epoch)",
        "photos[99 + epoch]",
    ],
)
def test_a_look_alike_keeps_its_persistent_workers(harmless, tmp_path):
    assert watched(harmless, harmless, tmp_path, epochs=3)[0] is None


STEP = """
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1)
def step(): optimizer.step()
EPOCHS = 40
"""


def script(between, within):
    body = (
        LOOP.format(between=between, within=within)
        + "print(images.shape[1], photos.labels[-1] - int(labels[-1]))"
    )
    return f'{HEAD}{STEP}if __name__ == "__main__":\n{textwrap.indent(body, "    ")}'


def test_run_finds_a_late_change_even_with_no_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script("if epoch == 30: photos.harden()", "pass"))
    assert [f.code for f in first_run(measures_step=False).training.findings][:1] == ["dataset-changes"]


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
    (tmp_path / "train.py").write_text(script(between, within).replace("self.cache[i] = i", "pass"))
    done = cli("run", "--max-workers", 4, "--contexts", "fork", *flags, "train.py", cwd=tmp_path)
    assert ("dataset-changes" in done.stderr, '"num_workers": 0' not in done.stdout) == (True, has_workers), (
        done.stderr
    )
    paste_into(tmp_path / "train.py", done.stdout, "num_workers=0")
    assert run_script(tmp_path / "train.py").strip() == printed
