"""Tests that whole commands leave the project, its output folder and the home folder unchanged.

Most tests run both with Linux's namespaces and without them.
"""

import json
import shutil
import subprocess
import sys
import time

import protections
import pytest
from helpers import COMMAND, ROOT, cli, contents, environment, first_run, linux_only

pytestmark = linux_only
QUICK = "--max-workers", "1", "--contexts", "fork", "--budget", "6s"
SCRIPT = "writes_everywhere.py"
FENCES = {"overlays": [], "landlock": protections.WITHOUT_NAMESPACES}


@pytest.fixture
def everything(tmp_path, monkeypatch):
    """Returns a folder that holds a project, its output folder and a home folder. It enters the project."""
    for name in ("project/package", "out", "home/.cache/project"):
        (tmp_path / name).mkdir(parents=True)
    for folder in ("project", "project/package"):
        shutil.copy(ROOT / "tests" / "scripts" / SCRIPT, tmp_path / folder)
    (tmp_path / "project" / "config.json").write_text(json.dumps({"out": str(tmp_path / "out")}))
    (tmp_path / "home" / ".cache" / "project" / "best.json").write_text("a month of work")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return tmp_path


@pytest.fixture(params=FENCES)
def prefix(request):
    """Returns the command to run loadertune under, so that it uses each protection of files in turn."""
    protections.require(request.param)
    return FENCES[request.param]


def run_plainly(*habits):
    """Runs the script without loadertune, so that it leaves the output files of an earlier run."""
    subprocess.run([sys.executable, SCRIPT, "old", *habits], check=True, capture_output=True)


def test_landlock_takes_over_where_namespaces_are_refused(everything):
    protections.require("landlock")
    (everything / "out" / "shell.txt").write_text("a month of work")
    before = contents(everything)
    done = cli("check", "--step-time", "1ms", SCRIPT, "newer", "programs", prefix=FENCES["landlock"])
    assert done.returncode == 0, done.stderr
    assert "Landlock" in done.stderr
    assert contents(everything) == before


@pytest.mark.long
def test_native_writers_do_not_reach_a_folder_that_a_config_file_names(everything, prefix):
    habits = "libraries", "programs", "pool"
    run_plainly(*habits)
    before = contents(everything)
    done = cli("run", *QUICK, SCRIPT, "newer", *habits, prefix=prefix)
    assert done.returncode == 0, done.stderr
    assert contents(everything) == before


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--no-isolation"]])
def test_a_package_keeps_its_earlier_results_and_gets_no_compiled_file(flags, everything, prefix):
    (everything / "project" / "config.json").write_text(json.dumps({"out": "."}))
    run_plainly("libraries")
    before = contents(everything)
    done = cli("run", *QUICK, *flags, "-m", "package.writes_everywhere", "newer", "libraries", prefix=prefix)
    assert done.returncode == 0, done.stderr
    assert contents(everything) == before
    assert list(everything.rglob("__pycache__")) == []


@pytest.mark.long
def test_no_statistics_of_a_short_pass_survive_and_another_jobs_log_does(everything, prefix):
    log = everything / "out" / "train.log"
    expected = contents(everything)
    command = [*prefix, *COMMAND, "run", *QUICK, SCRIPT, "newer", "statistics", "logs"]
    lines = 0
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as tuning:
        for _ in tuning.stderr:  # The other job adds a line whenever the tuning has got further.
            time.sleep(0.1)
            with log.open("a") as file:
                file.write("theirs\n")
            lines += 1
    expected[log] = b"theirs\n" * lines
    assert tuning.returncode == 0
    assert contents(everything) == expected


@pytest.mark.long
def test_the_guard_alone_diverts_the_common_native_writers(everything, monkeypatch):
    run_plainly("libraries")
    before = contents(everything)
    protections.use("guard", monkeypatch)
    first_run(SCRIPT, arguments=("newer", "libraries", "statistics", "logs"))
    assert contents(everything) == before
