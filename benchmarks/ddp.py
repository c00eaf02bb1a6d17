"""Times a real two-rank DDP script with the answer for one process, and with the answer for --ranks 2.

python benchmarks/ddp.py
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from whole_run import CASES, ENVIRONMENT

import loadertune

EPOCHS, ROUNDS = 3, 3
WORKLOADS = ("Jpeg()", "Remote()", "Fragments()")
SCRIPT = """\
import time, torch, workloads
import torch.distributed as dist
{snippet}
if __name__ == "__main__":
    dist.init_process_group("gloo")
    dataset = workloads.{call}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    sampler = torch.utils.data.DistributedSampler(dataset)
    dist.barrier()
    began = time.perf_counter()
    loader = torch.utils.data.DataLoader(dataset, 32, sampler=sampler, **loader_kwargs)
    for epoch in range({epochs}):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(torch.ones(32, 16)).sum().backward()
            optimizer.step()
    del loader
    dist.barrier()
    if dist.get_rank() == 0:
        print(time.perf_counter() - began)
    dist.destroy_process_group()
"""


def seconds_of(call, snippet):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT.format(call=call, snippet=snippet, epochs=EPOCHS))
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--log-dir", folder]
        done = subprocess.run(
            [sys.executable, *launcher, script], env=ENVIRONMENT, capture_output=True, check=True
        )
    return float(done.stdout.split()[-1])


def main():
    sys.path.insert(0, str(CASES))
    print("| workload | tuned for one process | seconds | tuned with --ranks 2 | seconds |\n|" + " --- |" * 5)
    for call in WORKLOADS:
        answers = [
            loadertune.tune(f"workloads:{call}", epochs=EPOCHS, ranks=n).recommendation for n in (1, 2)
        ]
        runs = {answer.snippet: [] for answer in answers}
        for _ in range(ROUNDS):
            for snippet, seconds in runs.items():
                seconds.append(seconds_of(call, snippet))
        cells = (f"{answer.settings} | {statistics.median(runs[answer.snippet]):.2f}" for answer in answers)
        print(f"| {call.removesuffix('()')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
