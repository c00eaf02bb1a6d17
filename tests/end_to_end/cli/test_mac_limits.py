"""Runs the commands on Linux under a Mac's limits, as tests/imitations/mac_limits imitates them."""

import json
import subprocess
import sys

import pytest
from helpers import cli, codes, environment, linux_only, live, tuned
from mac import on_a_mac
from remedy_examples import KINDS, suiting

from loadertune.answer.snippet import snippet_for
from loadertune.results import Settings

pytestmark = linux_only

TRAIN = """
import argparse
import torch
from mixed_batches import SlowMixed
from torch.utils.data import DataLoader

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=300)
    epochs = parser.parse_args().epochs
    model = torch.nn.Linear(4, 1).to("mps")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    loader = DataLoader(SlowMixed(256), 8, shuffle=True, num_workers=2)
    for epoch in range(epochs):
        for batch in loader:
            inputs = batch["box"].float().to("mps")
            targets = batch["weight"].float().to("mps")
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
    print("trained with persistent workers:", loader.persistent_workers)
"""


def python_on_a_mac(source, folder):
    """Run this Python source under the imitation of a Mac, and return what it prints. It must succeed."""
    (folder / "program.py").write_text(source)
    command = [sys.executable, "program.py"]
    variables = environment(**on_a_mac())
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_machine_is_described_as_a_mac(tmp_path):
    source = """
import json, os
from loadertune.machine import processes, resources, rules
machine = resources.Resources().machine(rules.rules_for(None, None).default, None)
print(json.dumps({
    "platform": machine.platform,
    "default_context": machine.default_context,
    "descriptor_limit": machine.descriptor_limit,
    "shared_memory_free": machine.shared_memory_free,
    "allowed_cores": processes.allowed_cores(),
    "memory_of_parent": processes.memory_of([os.getppid()]),
}))
"""
    facts = json.loads(python_on_a_mac(source, tmp_path))
    assert facts["platform"] == "darwin"
    assert facts["default_context"] == "spawn"
    assert facts["descriptor_limit"] == 256
    assert facts["shared_memory_free"] is None
    assert facts["allowed_cores"] is None
    assert facts["memory_of_parent"] > 0


def test_the_open_file_limit_grows_by_just_the_sockets_that_were_leaked(tmp_path):
    source = """
import socket
from loadertune.machine import descriptors
lost = descriptors.LostDescriptors()
kept = [socket.socketpair(), socket.socketpair(), open(__file__)]
lost.raise_limit()
lost.raise_limit()
print(descriptors.limit())
"""
    assert python_on_a_mac(source, tmp_path) == "260"


@pytest.mark.long
def test_the_projected_open_files_cover_what_restarting_workers_really_use(tmp_path):
    source = """
import torch
from helpers import workload_with
from loadertune.checks.judging import memory
from loadertune.machine.descriptors import count_open
from loadertune.results import BatchShape, MemoryInUse, Settings
if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["torch", "helpers"])
    held = MemoryInUse(descriptors=count_open())
    workload = workload_with(15, 8, batch=BatchShape(8, 8, 1), residence=held)
    loader = torch.utils.data.DataLoader(range(8), num_workers=4, multiprocessing_context="forkserver")
    real = max(count_open() for epoch in range(15) for batch in loader)
    print(real, memory.footprint(Settings(4, "forkserver"), workload, [], "darwin").descriptors)
"""
    real, projected = map(int, python_on_a_mac(source, tmp_path).split())
    assert real <= projected <= real + 16


@pytest.mark.long
def test_a_limit_that_the_users_code_raises_is_the_one_to_judge_by(tmp_path, monkeypatch):
    source = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (900, 900))\nrows = range(64)\n"
    (tmp_path / "roomy.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with live("roomy:rows", like="macos") as run:
        assert run.runner.constraints.nodes[0].machine.descriptor_limit == 900


@pytest.mark.long
def test_a_target_on_mps_gets_persistent_workers(tmp_path):
    arguments = "mixed_batches:SlowMixed(512)", "--epochs", 1000, "--max-workers", 2, "--budget", "300s"
    _, result = tuned(tmp_path, *arguments, **on_a_mac(with_mps=True))
    assert result.machine.device.startswith("mps")
    assert result.machine.platform == "darwin"
    assert result.data_check == "passed"
    assert result.recommendation.settings.persistent_workers


@pytest.mark.long
def test_a_script_that_would_run_out_of_open_files_is_checked_tuned_and_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    where = {"cwd": tmp_path, **on_a_mac(with_mps=True)}
    checked = cli("check", "--no-isolation", "train.py", **where)
    assert checked.returncode == 0, checked.stderr

    options = "--no-isolation", "--max-workers", 2, "--budget", "300s"
    _, result = tuned(tmp_path, "run", *options, "train.py", **where)
    assert "descriptor-limit" in codes(result)

    trained = cli("exec", "result.json", "train.py", "--epochs", 2, **where)
    assert trained.stdout == "trained with persistent workers: True\n", trained.stderr


@pytest.mark.long
def test_watch_reports_on_spawned_workers(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    done = cli("watch", "train.py", "--epochs", 1, cwd=tmp_path, **on_a_mac(with_mps=True))
    assert done.returncode == 0, done.stderr
    assert "32 batches" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("remedy", KINDS, ids=lambda remedy: remedy.name)
def test_a_pasted_remedy_delivers_the_data(remedy, tmp_path):
    """This includes the remedies that only Linux is offered, since an answer from there may be pasted."""
    _, workload = suiting(remedy)
    settings = Settings(1, "spawn", persistent_workers=True, remedies=(remedy.name,))
    snippet = snippet_for(settings.adding("private-descriptors"), workload)
    source = f"""{snippet}
if __name__ == "__main__":
    from caches import exactly
    from mixed_batches import ForEveryRemedy
    dataset = ForEveryRemedy(16)
    plain = list(torch.utils.data.DataLoader(dataset, 4))
    if "wrap_dataset" in globals():
        dataset = wrap_dataset(dataset)
    loader = torch.utils.data.DataLoader(dataset, 4, **loader_kwargs)
    print(exactly([*loader, *loader]) == exactly(2 * plain))
"""
    assert python_on_a_mac(source, tmp_path) == "True"
