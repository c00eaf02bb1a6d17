"""Whole tunings of tests/scripts/habits.py. Each must leave the folder as it was, and training unfinished."""

import shutil
import subprocess

import pytest
from helpers import ROOT, TORCHRUN, cli, codes, contents, environment, first_run, linux_only, long, run_script

from loadertune.report import files

pytestmark = linux_only
QUICK = "--max-workers", "4", "--contexts", "fork"


class Project:
    def __init__(self, folder, elsewhere):
        self.folder, self.output, self._events = folder, elsewhere / "result.json", elsewhere / "events"

    def events(self):
        return self._events.read_text().split() if self._events.exists() else []

    def tune(self, *habits, flags=()):
        done = cli("run", "--details", *QUICK, *flags, "--output", self.output, "habits.py", *habits)
        assert done.returncode == 0, done.stderr
        self.said, self.printed = " ".join(done.stderr.split()), done.stdout
        return files.load(self.output)


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEEN", str(elsewhere / "events"))
    monkeypatch.setenv("LOADERTUNE_WRITABLE", str(elsewhere))
    for name in ("habits.py", "telling.py"):
        shutil.copy(ROOT / "tests" / "scripts" / name, tmp_path)
    for name in ("metrics.csv", "best.pt", "skipped.log", "old/a.pt", "my runs/b.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a month of training")
    before, made = contents(tmp_path), Project(tmp_path, elsewhere)
    yield made
    assert (contents(tmp_path), "finished" in made.events()) == (before, False)


@pytest.mark.parametrize("isolates", [True, False])
@pytest.mark.long
def test_every_set_up_starts_clean_but_for_its_cache(isolates, project, request):
    if isolates:
        request.getfixturevalue("isolation")
    habits = "overwrites", "logs-samples", "fresh-output", "caches", *["deletes"] * isolates
    result = project.tune(*habits, flags=[] if isolates else ["--no-isolation"])
    assert (result.recommendation.settings.num_workers > 1, project.events()) == (True, ["preprocessed"])
    assert ("Linux isolates" in project.said, "files-kept" in codes(result)) == (isolates, True)


@pytest.mark.long
def test_a_slow_step_changes_nothing_pinning_included(project):
    result = project.tune("slow-step")
    assert result.recommendation.kwargs == result.baseline.kwargs
    assert "pin_memory" not in result.recommendation.kwargs
    assert "already hidden" in project.said


@pytest.mark.parametrize(
    ("habits", "passes"),
    [(("validates", "own-iterator"), 12), long(("validates", "rarely"), 4), long(("builds-late",), 12)],
)
def test_the_validation_loader_is_seen_with_its_own_passes(habits, passes, project):
    training, validation = first_run("habits.py", arguments=habits).tuned
    assert (training.passes, validation.passes, validation.step.batches > 0) == (12, passes, True)


@pytest.mark.long
@pytest.mark.parametrize("habit", ["validates", "builds-late"])
def test_the_validation_loader_gets_an_answer_of_its_own(habit, project, tmp_path_factory):
    result = project.tune(habit)
    (validation,) = result.other_loaders
    assert (validation.workload.samples, validation.workload.shuffled) == (96, False)
    assert (validation.gain.real_steps, validation.recommendation.settings.num_workers > 1) == (True, True)
    assert validation.recommendation.settings.persistent_workers == (habit == "validates")
    assert project.printed == result.recommendation.snippet == cli("show", project.output).stdout
    names = {}
    exec(project.printed, names)
    assert names["val_loader_kwargs"] == validation.recommendation.kwargs
    assert names["loader_kwargs"]["num_workers"] == result.recommendation.settings.num_workers


@pytest.mark.long
def test_one_line_gets_an_answer_that_suits_all_its_loaders(project):
    result = project.tune("same-line", "unsplit")
    (validation,) = result.other_loaders
    assert result.recommendation.settings == validation.recommendation.settings
    assert (result.recommendation.settings.num_workers <= 1, "val_" in project.printed) == (True, False)
    assert "duplicated-samples In the validation loader" in project.said


@pytest.fixture
def run_pasted_answer(project, tmp_path_factory, monkeypatch):
    def run(*habits):
        copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("pasted") / "copy") / "habits.py"
        copy.write_text(project.printed + copy.read_text().replace("**own", "**loader_kwargs"))
        monkeypatch.delenv("SEEN")
        return run_script(copy, *habits)

    return run


@pytest.mark.long
def test_a_loader_that_keeps_its_iterator_gets_workers_that_hold_once_pasted(project, run_pasted_answer):
    result = project.tune("own-iterator", "same-line")
    assert (result.recommendation.settings.num_workers > 1, result.gain.real_steps) == (True, True)
    assert run_pasted_answer("own-iterator", "same-line").count("tensor") == 12


@pytest.mark.long
def test_loaders_that_are_rebuilt_and_kept_leave_no_workers_behind(project, run_pasted_answer):
    assert project.tune("keeps-loaders").recommendation.settings.num_workers > 1
    assert run_pasted_answer("keeps-loaders").splitlines()[-1] == "0 workers alive"


@pytest.mark.long
def test_under_torchrun_a_ddp_script_is_tuned_on_all_ranks(project):
    ours = "-m", "loadertune", "run", *QUICK, "--output", project.output
    done = subprocess.run(
        [*TORCHRUN, *ours, "habits.py", "ddp"], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    result = files.load(project.output)
    assert (done.stdout, result.workload.ranks, result.workload.batches) == (
        result.recommendation.snippet,
        2,
        16,
    )
    assert (result.recommendation.settings.num_workers > 1, result.gain.real_steps) == (True, True)
