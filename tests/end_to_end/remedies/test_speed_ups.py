"""Speed-ups in real tunings, and in the answers that they print."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, cli, codes, environment, linux_only, run_pasted, tuned
from saved_speed_ups import LARGE, saved_with
from shaped import Shaped, same
from torch.utils.data import DataLoader

import loadertune
from loadertune.report import files
from loadertune.results import Settings


@linux_only
@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_a_result_gives_its_wrappers_and_its_pool_to_a_program(context):
    settings = Settings(1, context, remedies=("threads-4", "reused-buffers"))
    result = loadertune.Result(**vars(saved_with(settings, **LARGE)))
    batches = list(DataLoader(result.wrap_dataset(Shaped(2, length=8)), 4, **result.kwargs))
    assert same(batches, list(DataLoader(Shaped(2, length=8), 4)))
    assert not batches[0][0].is_shared()


@linux_only
def test_a_long_answer_goes_whole_to_a_pipe_and_to_a_file_from_a_terminal(tmp_path):
    path = tmp_path / "result.json"
    files.save(saved_with(Settings(remedies=("threads-8",))), path)
    piped = cli("show", path)
    ours, theirs = os.openpty()
    done = subprocess.run(
        [*COMMAND, "show", path], stdout=theirs, stderr=subprocess.PIPE, env=environment(TMPDIR=str(tmp_path))
    )
    shown = os.read(ours, 9999).decode()
    os.close(ours)
    os.close(theirs)
    saved_as = re.search(r"It is in (.*), and", done.stderr.decode())[1]
    assert Path(saved_as).read_text() == piped.stdout
    assert "Save it as loader_settings.py" in piped.stderr
    assert shown.startswith("# Use as")


def test_wrap_is_refused_beside_options_that_search_keywords_only():
    done = cli("workloads:Tiny", "--cache", "1GB", "--no-remedies")
    assert done.returncode == 2
    assert "--no-remedies" in done.stderr


SAME_EPOCHS = """\
import workloads
from shaped import same
dataset = workloads.{}
wrapped = globals().get("wrap_dataset", lambda dataset: dataset)(dataset)
loader = torch.utils.data.DataLoader(wrapped, 8, **loader_kwargs)
print(all(all(map(same, loader, torch.utils.data.DataLoader(dataset, 8))) for epoch in range(2)))"""


@linux_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("dataset", "flags", "remedy"),
    [
        ("Frames(48)", ("--batch-size", 8, "--epochs", 20), "kept-memory"),
        ("Tabular(20_000)", ("--wrap", "--epochs", 30), "batched-indexing"),
        ("Remote(512)", ("--wrap", "--max-workers", 2), "threads"),
        ("Remote(512)", ("--wrap", "--like", "windows", "--epochs", 2), "threads"),
        ("Remote(512, 0.02)", ("--cache", "1GB", "--max-workers", 2, "--batch-size", 2), "sample-cache"),
    ],
)
def test_a_tuning_finds_the_speed_up_and_the_pasted_answer_gives_the_same_data(
    dataset, flags, remedy, tmp_path
):
    done, result = tuned(tmp_path, f"workloads:{dataset}", *flags)
    assert remedy in str(result.recommendation.settings), done.stderr
    assert result.data_check == "passed", done.stderr
    assert run_pasted(done.stdout, SAME_EPOCHS.format(dataset), tmp_path) == "True"
    assert cli("show", tmp_path / "result.json").stdout == done.stdout


@linux_only
@pytest.mark.long
def test_a_tuning_says_why_a_wrapper_is_ruled_out(tmp_path):
    _, result = tuned(tmp_path, "hazards:OwnRng", "--cache", "1GB", "--max-workers", 2)
    assert "wrap_dataset" not in result.recommendation.snippet
    assert "wrapper-ruled-out" in codes(result)
