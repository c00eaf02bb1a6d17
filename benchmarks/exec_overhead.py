"""What `loadertune exec` adds to each batch, for a loader that does next to nothing."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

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
WAYS = {"python": (), "exec": ("-m", "loadertune", "exec", "result.json")}


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)

        def output(words):
            return subprocess.check_output([sys.executable, *words, "train.py"], cwd=folder)

        output(TUNE)
        rounds = [[float(output(words)) for words in WAYS.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(WAYS, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds) * 1e6:.1f} µs a batch")


if __name__ == "__main__":
    main()
