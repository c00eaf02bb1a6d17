"""`exec` and `apply` really use a saved tuning when they are given no file."""

from pathlib import Path

from helpers import cli
from script_results import FOUR, result_for

from loadertune.history import store
from loadertune.options import parse_options
from loadertune.target import Script

SCRIPT = """\
import torch
loader = torch.utils.data.DataLoader(range(64), batch_size=8)
print(loader.num_workers)
"""


def test_exec_and_apply_use_the_saved_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    store.save(result_for(FOUR), parse_options(Script("train.py")))

    trained = cli("exec", "train.py")
    assert trained.stdout == "4\n"
    assert "Using the saved tuning" in trained.stderr

    assert cli("apply", "--write").returncode == 0
    assert "num_workers=4" in Path("train.py").read_text()
    assert "has this answer already" in cli("apply").stderr
