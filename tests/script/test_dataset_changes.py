"""Scripts that change their dataset, and look-alikes that do not."""

import re
import runpy
import types

import pytest
from changing_scripts import HEAD, LOOP
from torch.utils import data

from loadertune.results import Settings
from loadertune.script.inside import loops
from loadertune.script.inside.changes.watcher import ChangeWatcher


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
