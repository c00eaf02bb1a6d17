"""The all-cores remedy, under a real OpenMP binding."""

import os
import subprocess
import sys

import psutil
import pytest
from helpers import environment, linux_only
from remedy_examples import PLAIN

from loadertune.answer.snippet import snippet_for
from loadertune.results import Settings

pytestmark = [
    linux_only,
    pytest.mark.long,
    pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores"),
]


def cpus_of_parent_and_worker(job, context, folder):
    """Runs the snippet on the CPUs in `job` under OpenMP's binding. Returns both processes' CPUs as text."""
    snippet = snippet_for(Settings(1, context, remedies=("all-cores",)), PLAIN)
    (folder / "train.py").write_text(f"""import torch
{snippet}
def own_cpus(_):
    return sorted(os.sched_getaffinity(0))
if __name__ == "__main__":
    print(own_cpus(0), *torch.utils.data.DataLoader([0], collate_fn=own_cpus, **loader_kwargs))
""")
    command = ["taskset", "-c", ",".join(map(str, job)), sys.executable, "train.py"]
    variables = environment(OMP_PROC_BIND="true", OMP_PLACES="threads")
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_bound_parents_worker_gets_the_jobs_cpus(context, tmp_path):
    job = sorted(os.sched_getaffinity(0))[:2]
    assert cpus_of_parent_and_worker(job, context, tmp_path) == f"{job[:1]} {job}"


def test_a_worker_stays_within_the_jobs_binding(tmp_path):
    job = sorted(os.sched_getaffinity(0))[:1]
    assert cpus_of_parent_and_worker(job, "fork", tmp_path) == f"{job} {job}"
