"""Tests `loadertune check` on real workers."""

import json
import shutil
import subprocess

import pytest
from helpers import ROOT, TORCHRUN, cli, contents, environment, linux_only, long

pytestmark = linux_only
RESIZING = """
import torch
from torch.utils.data import DataLoader

class Crops(torch.utils.data.Dataset):
    size = 1
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return torch.full((self.size,), float(index))

crops = Crops()
crops.size = 1
loader = DataLoader(crops, 8, True, num_workers=2, persistent_workers={persists})
weight = torch.ones((), requires_grad=True)
for epoch in range(20):
    for batch in loader:
        (weight * batch).sum().backward()
{change}
"""


def outcome_of(folder, *arguments):
    """Runs `loadertune check` in a folder. Returns its exit status, and the codes that decided it."""
    saved = folder / "check.json"
    done = cli("check", "--output", saved, *arguments, cwd=folder)
    assert saved.exists(), done.stderr
    codes = []
    for loader in json.loads(saved.read_text())["loaders"]:
        codes += [finding["code"] for finding in loader["findings"]]
    return done.returncode, codes


@pytest.fixture
def project(tmp_path):
    """A folder with the script checked.py, and a checkpoint that the script must not overwrite."""
    shutil.copy(ROOT / "tests" / "scripts" / "checked.py", tmp_path)
    (tmp_path / "best.pt").write_text("an earlier run's")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "status", "codes"),
    [
        ("hazards:OwnRng", 3, ["repeated-randomness"]),
        long("hazards:OwnRng --allow repeated-randomness", 0, []),
        long("hazards:reseeded --workers 4", 0, []),
        long("hazards:unsafe_baseline", 3, ["duplicated-samples"]),
        long("hazards:unsafe_baseline --workers 1", 0, []),
        long("hazards:CutPerWorker --workers 3", 3, ["epoch-length-changes"]),
        long("hazards:CountsEpochs", 3, ["repeated-epoch"]),
        long("hazards:SetEpoch", 0, []),
        long("hazards:Chatty", 0, []),
        long("hazards:Lambda", 0, []),
        long("hazards:Lambda --like windows", 3, ["not-picklable"]),
        long("hazards:configured --like macos", 3, ["samples-differ"]),
        long("hazards:Broken --workers 0", 3, ["error"]),
        long("hazards:DiesInWorker", 3, ["worker-died"]),
        long("hazards:Pool", 3, ["hang"]),
        long("hazards:Unsharded --workers 0 --ranks 2", 3, ["unsplit-between-ranks"]),
        long("hazards:GlobalRng --ranks 2", 0, []),
    ],
)
def test_a_target_gets_its_known_outcome(tmp_path, arguments, status, codes):
    exit_status, found_codes = outcome_of(tmp_path, *arguments.split())
    assert found_codes == codes
    assert exit_status == status


@pytest.mark.long
def test_a_target_that_cannot_be_imported_is_a_wrong_call():
    assert cli("check", "no_such_module:Rows").returncode == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "status", "codes"),
    [
        ("checked.py", 0, []),
        ("-m checked unsplit", 3, ["duplicated-samples"]),
        ("--loader 1 checked.py unsplit", 0, []),
        ("checked.py no-workers unsplit", 0, []),
        ("--workers 2 checked.py no-workers unsplit", 3, ["duplicated-samples"]),
        ("checked.py raises", 3, ["error"]),
        ("checked.py dies", 3, ["worker-died"]),
        ("checked.py hangs", 3, ["hang"]),
    ],
)
def test_a_script_gets_its_known_outcome(project, arguments, status, codes):
    exit_status, found_codes = outcome_of(project, *arguments.split())
    assert found_codes == codes
    assert exit_status == status


@pytest.mark.long
def test_a_script_leaves_no_trace(project):
    before = contents(project)
    assert cli("check", "checked.py", cwd=project).returncode == 0
    assert contents(project) == before


@pytest.mark.long
def test_a_script_that_fails_before_it_loads_is_a_wrong_call(project):
    done = cli("check", "checked.py", "crashes", cwd=project)
    assert done.returncode == 2
    assert "KeyError: 'config'" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "persists", "status", "codes"),
    [
        ("    crops.size += 1", True, 3, ["dataset-changes"]),
        ("    crops.size += 1", False, 0, []),
        ("    if epoch == 15:\n        crops.size = 2", True, 3, ["dataset-changes"]),
        ("        crops.size += 1", False, 3, ["dataset-changes"]),
    ],
    ids=["between epochs", "between epochs, with restarts", "late", "at every step"],
)
def test_a_change_that_the_scripts_own_workers_miss_is_a_problem(tmp_path, change, persists, status, codes):
    (tmp_path / "train.py").write_text(RESIZING.format(change=change, persists=persists))
    exit_status, found_codes = outcome_of(tmp_path, "train.py")
    assert found_codes == codes
    assert exit_status == status


@pytest.mark.long
def test_a_script_is_checked_on_ranks(tmp_path):
    for name in ("habits.py", "telling.py"):
        shutil.copy(ROOT / "tests" / "scripts" / name, tmp_path)
    exit_status, found_codes = outcome_of(tmp_path, "--ranks", "2", "habits.py", "ddp")
    assert found_codes == []
    assert exit_status == 0


@pytest.mark.long
def test_under_torchrun_only_rank_0_reports(tmp_path):
    command = [*TORCHRUN, "-m", "loadertune", "check", "hazards:GlobalRng"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Data check passed.") == 1
