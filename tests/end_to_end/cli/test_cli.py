"""These tests run the whole command. What they assert holds by a wide margin on any machine."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time

import optuna
import psutil
import pytest
from helpers import (
    COMMAND,
    FIXTURES,
    ROOT,
    assert_nothing_is_left,
    cli,
    codes,
    environment,
    linux_only,
    run_pasted,
    tuned,
)

import loadertune
from loadertune.history import store
from loadertune.report import files

FORK = ("--contexts", "fork", "--epochs", "2")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["tune", "--help"], ["--version"], ["show", FIXTURES / "result-1.json"]]
)
def test_light_commands_import_neither_torch_nor_optuna(arguments):
    done = cli(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert imported & {"torch", "optuna"} == set()


@linux_only
def test_the_snippet_is_all_of_standard_output_and_runs_when_pasted(tmp_path):
    repays_any_start = "--contexts", "fork", "--epochs", "100"
    done, result = tuned(tmp_path, "hazards:Chatty", *repays_any_start, "--max-workers", "6")
    assert done.stdout == result.recommendation.snippet
    assert 1 <= result.recommendation.kwargs["num_workers"] <= 6
    assert "decoder" not in done.stderr
    assert max(map(len, done.stderr.splitlines())) <= 80
    assert result.gain.low > 1
    saved = json.loads((tmp_path / "result.json").read_text())
    assert saved["schema"] == 1
    assert {"machine", "workload", "trials", "baseline", "recommendation", "findings"} <= saved.keys()
    assert cli("show", tmp_path / "result.json").stdout == done.stdout
    assert cli("show").stdout == done.stdout
    body = "print(sum(map(len, torch.utils.data.DataLoader(range(50), 8, **loader_kwargs))))"
    assert run_pasted(done.stdout, body, tmp_path) == "50"


def test_tune_returns_the_typed_result(tmp_path, capfd):
    result = loadertune.tune("workloads:Tiny", max_workers=0, output=tmp_path / "r.json")
    assert isinstance(result, loadertune.Result)
    assert result.recommendation.kwargs == {"num_workers": 0}
    assert vars(files.load(tmp_path / "r.json")) == vars(result)
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err == ""


@pytest.mark.long
def test_verbose_shows_the_datasets_output_on_standard_error():
    done = cli("hazards:Chatty", "--max-workers", "0", "--batches", "1", "--verbose")
    assert "loading annotations..." in done.stderr
    assert "annotations" not in done.stdout


def test_a_broken_dataset_exits_1_with_the_users_traceback():
    done = cli("hazards:Broken")
    assert done.returncode == 1
    assert done.stdout == ""
    assert "FileNotFoundError: [red]images/" in done.stderr
    assert "hazards.py" in done.stderr
    assert "site-packages" not in done.stderr


def test_a_target_that_is_not_found_exits_2():
    done = cli("workloads:remote")
    assert done.returncode == 2
    assert done.stdout == ""
    assert "Did you mean 'Remote'?" in done.stderr


def test_a_budget_that_verifies_nothing_keeps_the_baseline(tmp_path):
    _, result = tuned(tmp_path, "disguised:Slow", "--budget", "1s")
    assert result.recommendation.kwargs["num_workers"] == 0
    assert codes(result) == {"budget-too-small"}


@linux_only
def test_unsafe_own_settings_are_replaced_and_the_report_begins_with_the_reason(tmp_path):
    done, result = tuned(tmp_path, "hazards:unsafe_baseline", *FORK)
    assert result.recommendation.kwargs["num_workers"] <= 1
    said = " ".join(done.stderr.split())
    assert said.index("ruled out by duplicated-samples") < said.index("get_worker_info")
    assert said.index("get_worker_info") < said.index("Shutdown")
    assert result.findings[0].speedup_if_fixed is not None


@linux_only
@pytest.mark.long
def test_a_dataset_that_is_slow_to_build_is_built_once(tmp_path):
    source = """
import time, hazards
def make():
    print(file=open("builds", "a"))  # Each build adds one empty line.
    time.sleep(8)
    return hazards.GlobalRng()
"""
    (tmp_path / "slow_build.py").write_text(source)
    _, result = tuned(tmp_path, "slow_build:make", *FORK, "--max-workers", "6", cwd=tmp_path)
    assert result.recommendation.kwargs["num_workers"] >= 4
    assert result.data_check == "passed"
    assert not result.gain.interleaved
    assert (tmp_path / "builds").read_text() == "\n"


@linux_only
@pytest.mark.long
def test_256_descriptors_are_not_exceeded(tmp_path):
    prefix = ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh"]
    _, result = tuned(tmp_path, "workloads:Fragments(256)", *FORK, "--no-remedies", prefix=prefix)
    assert all(trial.ok for trial in result.trials)
    fixes = [finding.fix for finding in result.findings if finding.code == "descriptor-limit"]
    assert fixes == ["ulimit -n 65536"]


@linux_only
@pytest.mark.long
def test_64_mb_of_shared_memory_are_not_exceeded(tmp_path):
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    _, result = tuned(tmp_path, "workloads:Frames(32)", "--batch-size", "8", *FORK, prefix=prefix)
    assert result.recommendation.kwargs["num_workers"] == 0
    assert all(trial.ok for trial in result.trials)
    fixes = [finding.fix for finding in result.findings if finding.code == "shared-memory-limit"]
    assert any("--shm-size" in fix for fix in fixes)


@contextlib.contextmanager
def searching(folder, *arguments):
    """Start a tuning, and yield it and its descendants once two trials have ended and workers are alive."""
    command = [*COMMAND, "workloads:Remote", *FORK, *map(str, arguments)]
    variables = environment(TMPDIR=str(folder))
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            searched = (line for line in run.stderr if line.lstrip().startswith("search"))
            next(searched)
            next(searched)
            process = psutil.Process(run.pid)
            family = process.children(recursive=True)
            while len(family) < 8:
                assert run.poll() is None
                time.sleep(0.02)
                family = process.children(recursive=True)
            yield run, family
        finally:
            run.kill()


@linux_only
def test_ctrl_c_prints_and_saves_the_best_so_far(tmp_path, scratch):
    with searching(scratch, "--output", tmp_path / "r.json") as (run, family):
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
        result = files.load(tmp_path / "r.json")
        assert run.stdout.read() == result.recommendation.snippet
    assert result.interrupted
    (remembered,) = store.tunings_here()
    assert files.load(remembered.path) == result
    assert result.recommendation.kwargs["num_workers"] > 1
    assert_nothing_is_left(scratch, family)


@linux_only
@pytest.mark.long
def test_sigterm_leaves_nothing_even_with_file_system_sharing(scratch):
    with searching(scratch, "--like", "macos") as (run, family):
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert_nothing_is_left(scratch, family)


@linux_only
@pytest.mark.long
def test_a_killed_run_leaves_nothing_and_its_study_resumes(tmp_path, scratch):
    study = tmp_path / "a study?.db"
    with searching(scratch, "--study", study) as (run, family):
        run.kill()
    assert_nothing_is_left(scratch, family)

    done, result = tuned(tmp_path, "workloads:Remote", *FORK, "--study", study, "--max-workers", "1")
    assert "search  no workers" not in done.stderr
    assert any(trial.settings.num_workers > 1 for trial in result.trials)
    copy = shutil.copy(study, tmp_path / "copy.db")
    saved = optuna.load_study(study_name="loadertune", storage=f"sqlite:///{copy}")
    assert max(trial.params["num_workers"] for trial in saved.trials) > 1
    assert saved.best_params["num_workers"] <= 1

    refused = cli("workloads:Remote", *FORK, "--study", study, "--batch-size", "8")
    assert refused.returncode == 2
    assert "--batch-size: 32 there, 8 here" in refused.stderr


@linux_only
@pytest.mark.long
def test_two_runs_at_once_do_not_disturb_each_other(scratch):
    with searching(scratch, "--max-workers", "16") as (run, _):
        assert cli("workloads:Tiny", "--max-workers", "0", TMPDIR=str(scratch)).returncode == 0
        printed, said = run.communicate()
        assert run.returncode == 0
        assert "loader_kwargs" in printed
        assert "crash" not in said
    assert len(store.tunings_here()) == 2


@linux_only
@pytest.mark.long
def test_the_example_training_script_runs():
    done = subprocess.run([sys.executable, ROOT / "examples" / "train.py"], capture_output=True, text=True)
    assert "epoch 3: loss" in done.stdout, done.stderr


@pytest.mark.long
def test_samples_that_cannot_be_stacked_point_to_collate_fn(tmp_path):
    (tmp_path / "ragged.py").write_text(
        "import torch\nrows = [torch.ones(n) for n in range(64)]\nkeep = list"
    )
    failed = cli("ragged:rows", "--max-workers", "0", cwd=tmp_path)
    assert failed.returncode == 1
    assert "--collate-fn" in failed.stderr
    with_collate_fn = cli("ragged:rows", "--max-workers", "0", "--collate-fn", "ragged:keep", cwd=tmp_path)
    assert with_collate_fn.returncode == 0


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("loadertune.cli", {"torch", "optuna"}),
        ("loadertune.supervisor.start, loadertune.script.job, loadertune.search.samplers", {"torch"}),
        ("loadertune.checkup.target, loadertune.checkup.script", {"torch", "optuna"}),
    ],
    ids=["help and show", "the supervisor", "check"],
)
def test_heavy_libraries_are_imported_only_where_they_are_needed(modules, unwanted):
    code = f"import sys, {modules}; print({unwanted} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
