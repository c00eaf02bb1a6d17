"""Tunes scripts and objects of the real frameworks, and runs each script again with its answer pasted."""

import json
import os
import shutil
import sys

import pytest
from helpers import ROOT, codes, linux_only, paste_into, run_pasted, run_script, tuned, workload_with

from loadertune.answer.snippet import snippet_for
from loadertune.results import Settings

pytestmark = [pytest.mark.long, linux_only]
QUICK = "--max-workers", 4, "--contexts", "fork", "--budget", "120s"


@pytest.fixture
def folder(tmp_path):
    """Returns a copy of tests/scripts, in which a test may edit and run the scripts."""
    return shutil.copytree(ROOT / "tests" / "scripts", tmp_path / "scripts")


@pytest.mark.parametrize(
    ("name", "arguments", "old"),
    [
        ("with_hydra.py", ["+lr=0.1"], "num_workers=0"),
        ("with_lightning.py", [], "num_workers=0"),
        ("with_trainer.py", [], "dataloader_num_workers=0"),
        ("with_accelerate.py", [], "num_workers=0"),
        ("with_pyg.py", [], "num_workers=0"),
    ],
)
def test_a_script_is_tuned_unharmed_and_the_answer_pastes(name, arguments, old, folder):
    script = folder / name
    checkpoint = folder / "checkpoint.pt"
    checkpoint.write_bytes(b"a month of training")
    done, result = tuned(folder, "run", *QUICK, name, *arguments, cwd=folder)
    workload = result.workload
    lines = script.read_text().splitlines()
    assert checkpoint.read_bytes() == b"a month of training"
    assert workload.samples == 256
    assert result.recommendation.settings.num_workers > 1
    assert result.data_check == "passed"
    line = int(workload.site.place.removeprefix(f"{name}:"))
    assert old in "".join(lines[line - 1 : line + 2])
    assert workload.site.arguments == (old.removesuffix("=0"),)
    if name in ("with_lightning.py", "with_trainer.py"):
        (validation,) = result.other_loaders
        assert validation.workload.samples == 64
        assert validation.workload.epochs == 6
        assert workload.epochs == 6
        assert "Trainer" in workload.epochs_from
        assert result.gain.real_steps is True
    if name == "with_trainer.py":
        assert validation.recommendation.settings == result.recommendation.settings
        assert workload.step_batches % 4 == 0
        assert 0.01 <= workload.step_seconds < 0.04
        assert all(key.startswith("dataloader_") for key in result.recommendation.kwargs)
    paste_into(script, done.stdout, old)
    assert "trained" in run_script(script, *arguments)


@pytest.mark.parametrize(
    ("target", "batches", "note"),
    [
        ("with_lightning:Data", 32, None),
        ("with_trainer:make_trainer", 32, None),
        ("with_pyg:make_loader", 32, None),
        ("targets:hugging_face", 16, None),
        ("targets:web_loader", 16, "outer-stages"),
        ("targets:stateful", 32, "checkpoint-workers"),
    ],
)
def test_a_frameworks_object_is_a_target(target, batches, note, folder):
    _, result = tuned(folder, target, "--epochs", 2, *QUICK, cwd=folder)
    assert result.workload.batches == batches
    assert result.recommendation.settings.num_workers > 1
    assert result.data_check == "passed"
    assert all(trial.ok for trial in result.trials)
    if note is not None:
        assert note in codes(result)


@pytest.mark.parametrize("seeds_workers", [True, False])
def test_a_remedy_leaves_lightnings_worker_seeding_as_it_was(seeds_workers, tmp_path):
    workload = workload_with(lightning="lightning.fabric")
    body = f"""\
import lightning, random
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
def drawn(**kwargs):
    lightning.seed_everything(0, workers={seeds_workers})
    loader = torch.utils.data.DataLoader(range(2), collate_fn=lambda _: random.random(), **kwargs)
    _auto_add_worker_init_fn(loader, 0)
    return list(loader)
print(drawn(**loader_kwargs) == drawn(num_workers=2))"""
    snippet = snippet_for(Settings(2, "fork", remedies=("by-value",)), workload)
    assert run_pasted(snippet, body, tmp_path) == "True"


def test_a_class_from_a_cell_is_tuned_in_a_real_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    kernel = tmp_path / "kernels" / "here"
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(
        json.dumps({"argv": command, "display_name": "", "language": "python"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    manager, client = start_new_kernel(kernel_name="here", cwd=os.fspath(tmp_path))

    def cell(code):
        """Runs one notebook cell, and returns what it displayed, by MIME type."""
        shown = {}
        reply = client.execute_interactive(
            code, output_hook=lambda m: shown.update(m["content"].get("data", {}))
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return shown

    try:
        cell("import collections, time, torch, loadertune\nRow = collections.namedtuple('Row', 'x')")
        cell(
            "class Rows:\n    reads, table = 0, torch.arange(256)\n    def __len__(self): return 256\n    def"
            " __getitem__(self, i):\n        self.reads += 1; time.sleep(0.004); return Row(self.table[i])"
        )
        # The counter of reads is state that workers would not share, but only this test looks at it.
        tuning = "loadertune.tune(rows, epochs=2, max_workers=4, allow='changing-state')"
        shown = cell(f"rows = Rows()\nresult = {tuning}\nresult")
        for part in ("<table", "<svg", "loader_kwargs", "defined-in-main"):
            assert part in shown["text/html"]
        assert cell("rows.reads, rows.table.is_shared()")["text/plain"] == "(0, False)"
        assert cell("result.kwargs['multiprocessing_context']")["text/plain"] == "'fork'"
        total = cell("sum(int(b.x.sum()) for b in torch.utils.data.DataLoader(rows, 32, **result.kwargs))")
        assert total["text/plain"] == str(sum(range(256)))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
