"""Measures the time that `loadertune exec` adds to each batch, on a loader that does almost no work."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# This script prints the mean seconds for each batch.
SCRIPT = """\
import time, torch
loader = torch.utils.data.DataLoader(range(200_000), batch_size=1, collate_fn=len)
began = time.perf_counter()
for batch in loader:
    pass
print((time.perf_counter() - began) / len(loader))
"""
ROUNDS = 5
TUNE = "-m", "loadertune", "run", "--max-workers", "0", "--step-time", "1ms", "--output", "result.json"
# These are the arguments that come between `python` and the script, for each way to run the script.
WAYS = {"python": (), "exec": ("-m", "loadertune", "exec", "result.json")}


def run_script(python_arguments, folder):
    """Runs train.py in the folder, with these arguments before its name, and returns what it printed."""
    return subprocess.check_output([sys.executable, *python_arguments, "train.py"], cwd=folder)


def main():
    times_by_way = {name: [] for name in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        run_script(TUNE, folder)
        for _ in range(ROUNDS):
            for name, python_arguments in WAYS.items():
                printed = run_script(python_arguments, folder)
                times_by_way[name].append(float(printed))
    for name, times in times_by_way.items():
        microseconds = statistics.median(times) * 1e6
        print(f"{name}: {microseconds:.1f} µs a batch")


if __name__ == "__main__":
    main()
