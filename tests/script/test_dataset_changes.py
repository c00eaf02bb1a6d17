"""Tests scripts that change their dataset, and similar scripts that do not."""

import re

import pytest
from changing_scripts import HEAD, LOOP
from watched_scripts import finding_about

from loadertune.results import Settings


def watched(between, within, folder, epochs):
    """Run a script for some epochs, and return the finding about its dataset and the script's lines.

    The statement `between` runs between two epochs, and `within` runs in each step.
    """
    text = HEAD.replace("time.sleep(0.002)", "") + LOOP.format(between=between, within=within)
    return finding_about(text, folder, epochs), text.splitlines()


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
        ("globals()['SCALE'] = 2", "SCALE", "globals()"),
        ("photos.steps[0].side = 16", "size", "side = 16"),
        ("scheduler.step()", "size", "def step"),
        ("Scheduler(photos).step()", "size", "def step"),
        ("[setattr(part, 'size', 16) for part in photos.steps]", "size", "for part"),
        ("[setattr(photos.steps[0], key, LATE[key]) for key in LATE]", "size", "for key"),
        ("assign(photos.steps[0], LATE)", "size", "for name in values:"),
        ("vars(photos.steps[0]).update(LATE)", "size", "update(LATE)"),
        ("photos.steps[0].__dict__[min(LATE)] = 16", "size", "__dict__"),
        ("object.__setattr__(photos.steps[0], min(LATE), 16)", "size", "__setattr__"),
        ("photos.configure(size=16)", "size", "photos.configure"),
        ("getattr(photos, min(['harden']))()", "size", "getattr"),
        ("photos.level = torch.tensor(3)", "level", "tensor(3)"),
    ],
)
def test_a_change_between_epochs_rules_out_persistence_and_names_its_line(
    change, name, line, epochs, tmp_path
):
    finding, lines = watched(f"if epoch == 2: {change}", "pass", tmp_path, epochs)
    place = re.match(r"train.py:(\d+)", finding.message)
    named_line = lines[int(place[1]) - 1]
    assert finding.code == "dataset-changes"
    assert f"`{name}`" in finding.message
    assert line in named_line
    assert not finding.rules_out(Settings(2, "fork", persistent_workers=False))
    assert finding.rules_out(Settings(2, "fork", persistent_workers=True))


@pytest.mark.parametrize(
    "change",
    [
        "photos.labels = [label + 1 for label in photos.labels]",
        "if epoch > 9: photos.labels[0] = 1",
        "adapt(epoch)",
        "if MODE == 'relabels': photos.labels[0] = 1",
        "if args.relabels: photos.labels[0] = 1",
        "if epoch > 9: rescale()",
        "if epoch > 9: assign(photos, LATE)",
        "if photos.reads > 999: photos.labels[0] = 1",
        "getattr(photos, 'lab' + 'els').reverse()",
    ],
)
def test_a_change_within_an_epoch_rules_out_workers(change, tmp_path):
    finding, _ = watched("pass", change, tmp_path, epochs=1)
    assert finding.rules_out(Settings(1, "fork"))
    assert not finding.rules_out(Settings())


@pytest.mark.parametrize("flag", ["args.relabels", "MODE == 'progressive'"])
def test_a_change_behind_a_flag_that_is_off_rules_out_persistence(flag, tmp_path):
    finding, _ = watched(f"if {flag}: photos.harden()", "pass", tmp_path, epochs=3)
    assert finding.rules_out(Settings(2, "fork", persistent_workers=True))


@pytest.mark.parametrize(("job", "may_have_workers"), [("train", True), ("distill", False)])
def test_a_change_within_another_jobs_epochs_rules_out_only_persistence(
    job, may_have_workers, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["train.py", job])
    loop = LOOP.format(between="pass", within="if JOB == 'distill': adapt(epoch)")
    finding = finding_about(f"import sys\nJOB = sys.argv[1]\n{HEAD}{loop}", tmp_path, epochs=1)
    assert finding.rules_out(Settings(2, "fork", persistent_workers=True))
    assert finding.rules_out(Settings(2, "fork")) != may_have_workers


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
        "photos.set_level(1)",
        "photos.twin().describe()",
        "copy.deepcopy(photos).harden()",
        "Photos().labels.append(1)",
        "list(photos.labels).append(1)",
        "meter.update(size=1)",
        "Meter().update(size=1)",
        "Scheduler(Photos()).step()",
        "assign(dict().get('meter', meter), LATE)",
        "assign(args, LATE)",
        "[assign(layer, LATE) for layer in model.modules()]",
        "vars(photos).update(name='other')",
        "photos.labels.__len__()",
        "photos[99 + epoch]",
    ],
)
def test_a_statement_that_changes_no_sample_rules_out_nothing(harmless, tmp_path):
    finding, _ = watched(harmless, harmless, tmp_path, epochs=3)
    assert finding is None
