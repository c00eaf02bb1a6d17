"""These tests need neither fork nor signals. On other platforms, they run under Windows' rules."""

import subprocess
import sys
import tempfile
import time

import psutil
import pytest
from helpers import (
    COMMAND,
    assert_nothing_is_left,
    contents,
    environment,
    live,
    run_pasted,
    surveyed,
    workload_with,
)

from loadertune.answer.snippet import snippet_for
from loadertune.remedies import usable
from loadertune.results import Settings, Traits

pytestmark = [pytest.mark.long, pytest.mark.windows]
# Each key is a worker count, with "p" for persistent workers.
SETTINGS = {"0": Settings(), "4": Settings(4, "spawn"), "4p": Settings(4, "spawn", True)}


@pytest.mark.parametrize(
    ("target", "code", "still_allowed"),
    [
        ("Unsharded", "duplicated-samples", "0"),
        ("OwnRng", "repeated-randomness", "0"),
        ("SetEpoch", "stale-epoch", "0 4"),
        ("CountsEpochs", "repeated-epoch", "0 4p"),
        ("GlobalRng", None, "0 4 4p"),
        ("LazyHandle", None, "0 4 4p"),
    ],
)
def test_each_hazard_is_found_and_rules_out_the_same_settings_with_spawn_alone(target, code, still_allowed):
    with live(f"hazards:{target}", like="windows", budget=300) as run:
        expected_codes = [code] if code else []
        assert [finding.code for finding in surveyed(run)] == expected_codes
        allowed = [key for key, settings in SETTINGS.items() if run.allows(settings)]
        assert allowed == still_allowed.split()


@pytest.mark.parametrize("names", [("one-thread", "reseed"), ("threads-4", "sample-cache", "parallel-start")])
def test_pasted_remedies_deliver_the_same_batches(names, tmp_path):
    facts = {"samples": 16, "cache_bytes": 1 << 30, "traits": Traits(cached_bytes=1 << 20, parts=("Shaped",))}
    settings = Settings(2, "spawn", True, remedies=names)
    workload = workload_with(2, wraps=True, **facts)
    assert usable(names[0], settings, workload, "win32")
    body = """\
from shaped import Shaped, same
dataset = globals().get("wrap_dataset", lambda plain: plain)(Shaped(3, length=16))
loader = torch.utils.data.DataLoader(dataset, 4, **loader_kwargs)
print(same([*loader, *loader], 2 * [*torch.utils.data.DataLoader(Shaped(3, length=16), 4)]))
print(hasattr(dataset, "_store") and dataset._store.header().entries == 16)"""
    printed = run_pasted(snippet_for(settings, workload), body, tmp_path)
    batches_are_the_same, cache_is_full = printed.split()
    assert batches_are_the_same == "True"
    is_cached = "sample-cache" in names and sys.platform != "win32"
    assert cache_is_full == str(is_cached)


SCRIPT = """\
import pathlib, torch, workloads
if __name__ == "__main__":
    pathlib.Path("older.txt").write_text("lost")
    pathlib.Path("new.txt").write_text("left")
    optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], lr=0.1)
    for batch in torch.utils.data.DataLoader(workloads.Remote(50_000), 32, num_workers=2):
        weight.sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("command", [("tune", "workloads:Remote"), ("run", "--no-isolation", "train.py")])
def test_a_kill_leaves_no_process_and_no_file(command, tmp_path, scratch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "older.txt").write_text("kept")
    before = contents(tmp_path)
    variables = environment(TMPDIR=str(scratch), TEMP=str(scratch), TMP=str(scratch))
    # Without this, creating any optimizer would leave torch's own cache folder in scratch.
    variables["TORCHINDUCTOR_CACHE_DIR"] = tempfile.gettempdir()
    subcommand, *arguments = command
    words = [*COMMAND, subcommand, "--like", "windows", *arguments]
    with subprocess.Popen(words, cwd=tmp_path, env=variables, stderr=subprocess.DEVNULL) as run:
        try:
            ours = psutil.Process(run.pid)
            while True:
                family = ours.children(recursive=True)
                has_written = subcommand == "tune" or (tmp_path / "new.txt").exists()
                has_workers = len(family) >= len(ours.children()) + 2
                if has_written and has_workers:
                    break
                assert run.poll() is None
                time.sleep(0.1)
        finally:
            run.kill()
    assert_nothing_is_left(scratch, family)
    assert contents(tmp_path) == before
