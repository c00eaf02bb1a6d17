"""Measures what `loadertune watch` costs: for each batch, once at the start, and over a whole training run.

Plain `python` and `watch` take turns, and swap their order in each round. Each figure is the median of the
rounds' differences. CPU time includes every process, and depends less on a busy machine than the clock does.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# Its loader does next to nothing. It prints the CPU seconds that one batch takes.
EMPTY_BATCHES = """\
import time, torch
loader = torch.utils.data.DataLoader(range(100_000), batch_size=1, collate_fn=len)
began = time.process_time()
for batch in loader:
    pass
print((time.process_time() - began) / len(loader))
"""

# It prints the CPU seconds of its first loader, which is when `watch` joins in.
FIRST_LOADER = """\
import time, torch
began = time.process_time()
list(torch.utils.data.DataLoader(range(1)))
print(time.process_time() - began)
"""

# Its cost under `watch` is that of the command itself. Torch's import would drown that in noise.
NOTHING = "print(0)"

TRAINING = """\
import sys, torch
class Noise(torch.utils.data.Dataset):
    def __len__(self): return 3200
    def __getitem__(self, index): return torch.rand(3, 32, 32), index % 10
if __name__ == "__main__":
    layers = [torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(28800, 10)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    loader = torch.utils.data.DataLoader(Noise(), batch_size=32, shuffle=True, num_workers=1)
    for epoch in range(int(sys.argv[1])):
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    print(int(sys.argv[1]) * len(loader))
"""


@dataclass
class Timing:
    printed: float
    cpu_seconds: float
    wall_seconds: float


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_once(command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    cpu_before = cpu_seconds_of_children()
    began = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    wall_seconds = time.perf_counter() - began
    return Timing(float(done.stdout), cpu_seconds_of_children() - cpu_before, wall_seconds)


def interleaved(source, rounds, *arguments):
    """Returns a pair of timings for each round: one under plain Python, and one under `watch`."""
    pairs = []
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(source)
        plain_command = [sys.executable, script, *arguments]
        watch_command = [sys.executable, "-m", "loadertune", "watch", script, *arguments]
        for number in range(rounds):
            if number % 2:
                watched = run_once(watch_command)
                plain = run_once(plain_command)
            else:
                plain = run_once(plain_command)
                watched = run_once(watch_command)
            pairs.append((plain, watched))
    return pairs


def added(pairs, figure):
    """Returns how much larger a figure is under `watch`, in the median round."""
    return statistics.median(getattr(watched, figure) - getattr(plain, figure) for plain, watched in pairs)


def print_whole_run(pairs, figure, name):
    plain_seconds = statistics.median(getattr(plain, figure) for plain, _ in pairs)
    shares = [getattr(watched, figure) / getattr(plain, figure) - 1 for plain, watched in pairs]
    spread = f"{min(shares):+.1%} to {max(shares):+.1%}"
    print(f"whole run, {name}: {statistics.median(shares):+.1%} of {plain_seconds:.0f} s (rounds: {spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=80, help="of the whole run; 0 leaves it out")
    options = parser.parse_args()

    batch_seconds = added(interleaved(EMPTY_BATCHES, options.rounds), "printed")
    print(f"each batch: {batch_seconds * 1e6:.1f} µs of CPU time")
    command_seconds = added(interleaved(NOTHING, options.rounds), "cpu_seconds")
    print(f"starting the command: {command_seconds:.2f} s of CPU time")
    joining_seconds = added(interleaved(FIRST_LOADER, options.rounds), "printed")
    print(f"the first loader of a process: {joining_seconds:.2f} s of CPU time", flush=True)
    if not options.epochs:
        return

    pairs = interleaved(TRAINING, options.rounds, str(options.epochs))
    print_whole_run(pairs, "wall_seconds", "by the clock")
    print_whole_run(pairs, "cpu_seconds", "by CPU time")
    plain, _ = pairs[0]
    sum_of_parts = command_seconds + joining_seconds + batch_seconds * plain.printed
    print(f"whole run, from the three costs above: {sum_of_parts / plain.cpu_seconds:+.2%} of its CPU time")


if __name__ == "__main__":
    main()
