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

EPOCHS = 3
ROUNDS = 3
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
    """Trains on two ranks with the snippet pasted in, and returns the time that rank 0 printed.

    `call` is the code that builds the dataset, such as `Jpeg()`.
    """
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(SCRIPT.format(call=call, snippet=snippet, epochs=EPOCHS))
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--log-dir", folder]
        done = subprocess.run(
            [sys.executable, *launcher, script], env=ENVIRONMENT, capture_output=True, check=True
        )
    return float(done.stdout.split()[-1])


def print_row(call):
    """Tunes a workload for one rank and for two, times both answers on two ranks, and prints a table row."""
    answers = []
    for ranks in (1, 2):
        result = loadertune.tune(f"workloads:{call}", epochs=EPOCHS, ranks=ranks)
        answers.append(result.recommendation)

    times_by_snippet = {answer.snippet: [] for answer in answers}
    for _ in range(ROUNDS):
        for snippet, times in times_by_snippet.items():
            times.append(seconds_of(call, snippet))

    cells = [call.removesuffix("()")]
    for answer in answers:
        median = statistics.median(times_by_snippet[answer.snippet])
        cells += [str(answer.settings), f"{median:.2f}"]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    sys.path.insert(0, str(CASES))
    print("| workload | tuned for one process | seconds | tuned with --ranks 2 | seconds |")
    print("| --- | --- | --- | --- | --- |")
    for call in WORKLOADS:
        print_row(call)


if __name__ == "__main__":
    main()
