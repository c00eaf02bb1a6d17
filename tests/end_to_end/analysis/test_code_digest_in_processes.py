"""Every process that builds a loader for a study gives the same digest of its code."""

import subprocess
import sys

DATA = """\
import os, tempfile, torch
FOLDER = tempfile.mkdtemp(dir=".")
SPLITS = {"train", "test", "valid"}
exec("def is_known(name): return name in {'a', 'b', 'c'} or name in KINDS")
KINDS = {"x", "y", "z"}
class Rows(torch.utils.data.Dataset):
    owner = os.getpid()
    def __len__(self): return 8
    def __getitem__(self, index): return len(FOLDER) + len(SPLITS) + is_known(index)
"""
BUILD = """\
from pathlib import Path
from loadertune.trial.building.builder import build_target
from loadertune.protocol.messages import Build
from loadertune.options import Options
from loadertune.target import parse_target
for study in (Path("study.db"), None):
    options = Options(parse_target("data.py:Rows"), study=study)
    print(build_target(Build(options, "unused"), 0.0).code_digest)
"""


def test_the_digest_is_the_same_in_every_process_and_made_only_for_a_study(tmp_path, monkeypatch):
    (tmp_path / "data.py").write_text(DATA)
    outputs = []
    for hash_seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        outputs.append(subprocess.check_output([sys.executable, "-c", BUILD], cwd=tmp_path, text=True))
    for_a_study, otherwise = outputs[0].splitlines()
    assert len(for_a_study) == 12
    assert otherwise == ""
    assert outputs[1] == outputs[0]
