"""Tunes tests/scripts/habits.py, a training script whose arguments switch on habits of real scripts."""

import shutil
import subprocess

import pytest
from helpers import ROOT, TORCHRUN, cli, codes, contents, environment, first_run, linux_only, long, run_script

from loadertune.report import files

pytestmark = linux_only
QUICK = "--max-workers", "4", "--contexts", "fork"


class Project:
    """A folder with habits.py. The result and the script's events are kept in the folder `elsewhere`."""

    def __init__(self, folder, elsewhere):
        self.folder = folder
        self.output = elsewhere / "result.json"
        self._events = elsewhere / "events"

    def events(self):
        """Returns the words that the script has passed to `tell`."""
        if not self._events.exists():
            return []
        return self._events.read_text().split()

    def tune(self, *habits, flags=()):
        """Tunes the script with these habits, and returns the result.

        It keeps the report in `said`, on one line, and the snippet in `printed`.
        """
        done = cli("run", "--details", *QUICK, *flags, "--output", self.output, "habits.py", *habits)
        assert done.returncode == 0, done.stderr
        self.said = " ".join(done.stderr.split())
        self.printed = done.stdout
        return files.load(self.output)


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch):
    """Yields a Project in the current folder.

    Afterwards it asserts that no file changed, and that training never finished.
    """
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEEN", str(elsewhere / "events"))
    monkeypatch.setenv("LOADERTUNE_WRITABLE", str(elsewhere))
    for name in ("habits.py", "telling.py"):
        shutil.copy(ROOT / "tests" / "scripts" / name, tmp_path)
    for name in ("metrics.csv", "best.pt", "skipped.log", "old/a.pt", "my runs/b.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("a month of training")
    before = contents(tmp_path)
    made = Project(tmp_path, elsewhere)
    yield made
    assert contents(tmp_path) == before
    assert "finished" not in made.events()


@pytest.mark.parametrize("isolates", [True, False])
@pytest.mark.long
def test_each_run_of_the_script_sees_the_original_files_and_keeps_its_cache(isolates, project, request):
    habits = ["overwrites", "logs-samples", "fresh-output", "caches"]
    flags = []
    if isolates:
        request.getfixturevalue("isolation")
        habits.append("deletes")
    else:
        flags.append("--no-isolation")
    result = project.tune(*habits, flags=flags)
    assert result.recommendation.settings.num_workers > 1
    assert project.events() == ["preprocessed"]
    assert ("Linux isolates" in project.said) == isolates
    assert "files-kept" in codes(result)


@pytest.mark.long
def test_a_script_with_a_slow_step_keeps_its_settings_and_gets_no_pinning(project):
    result = project.tune("slow-step")
    assert result.recommendation.kwargs == result.baseline.kwargs
    assert "pin_memory" not in result.recommendation.kwargs
    assert "Already as good as it gets" in project.said


@pytest.mark.parametrize(
    ("habits", "passes"),
    [(("validates", "own-iterator"), 12), long(("validates", "rarely"), 4), long(("builds-late",), 12)],
)
def test_the_validation_loader_is_seen_with_its_own_passes(habits, passes, project):
    training, validation = first_run("habits.py", arguments=habits).tuned
    assert training.passes == 12
    assert validation.passes == passes
    assert validation.step.batches > 0


@pytest.mark.long
@pytest.mark.parametrize("habit", ["validates", "builds-late"])
def test_the_validation_loader_gets_an_answer_of_its_own(habit, project, tmp_path_factory):
    result = project.tune(habit)
    (validation,) = result.other_loaders
    assert validation.workload.samples == 96
    assert validation.workload.shuffled is False
    assert validation.gain.real_steps
    assert validation.recommendation.settings.num_workers > 1
    assert validation.recommendation.settings.persistent_workers == (habit == "validates")
    assert project.printed == result.recommendation.snippet
    assert cli("show", project.output).stdout == project.printed
    names = {}
    exec(project.printed, names)
    assert names["val_loader_kwargs"] == validation.recommendation.kwargs
    assert names["loader_kwargs"]["num_workers"] == result.recommendation.settings.num_workers


@pytest.mark.long
def test_one_line_gets_an_answer_that_suits_all_its_loaders(project):
    result = project.tune("same-line", "unsplit")
    (validation,) = result.other_loaders
    assert result.recommendation.settings == validation.recommendation.settings
    assert result.recommendation.settings.num_workers <= 1
    assert "val_" not in project.printed
    assert "duplicated-samples In the validation loader" in project.said


@pytest.fixture
def run_pasted_answer(project, tmp_path_factory, monkeypatch):
    """Returns a function that pastes the answer into a copy of the script, and returns what that prints."""

    def run(*habits):
        copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("pasted") / "copy")
        script = copy / "habits.py"
        edited = script.read_text().replace("**own", "**loader_kwargs")
        script.write_text(project.printed + edited)
        monkeypatch.delenv("SEEN")
        return run_script(script, *habits)

    return run


@pytest.mark.long
def test_a_loader_that_keeps_its_iterator_gets_workers_that_work_once_pasted(project, run_pasted_answer):
    result = project.tune("own-iterator", "same-line")
    assert result.recommendation.settings.num_workers > 1
    assert result.gain.real_steps
    assert run_pasted_answer("own-iterator", "same-line").count("tensor") == 12


@pytest.mark.long
def test_loaders_that_are_rebuilt_and_kept_leave_no_workers_behind(project, run_pasted_answer):
    assert project.tune("keeps-loaders").recommendation.settings.num_workers > 1
    assert run_pasted_answer("keeps-loaders").splitlines()[-1] == "0 workers alive"


@pytest.mark.long
def test_under_torchrun_a_ddp_script_is_tuned_on_all_ranks(project):
    command = [*TORCHRUN, "-m", "loadertune", "run", *QUICK, "--output", project.output, "habits.py", "ddp"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = files.load(project.output)
    assert done.stdout == result.recommendation.snippet
    assert result.workload.ranks == 2
    assert result.workload.batches == 16
    assert result.recommendation.settings.num_workers > 1
    assert result.gain.real_steps
