"""Trains, and writes to a folder that only config.json names: `python writes_everywhere.py WORD HABIT...`.

What it writes depends on WORD, so that a plain run can first make the older files.
"""

import importlib.util
import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

WORD, *HABITS = sys.argv[1:]
NUMBER = len(WORD)


def has(library):
    """Returns True if the library is installed."""
    return importlib.util.find_spec(library) is not None


def note(path):
    """Writes the script's WORD to the file."""
    Path(path).write_text(WORD)


def write_through_libraries(out):
    """Writes files into `out` through SQLite, NumPy, torch, and any other installed native library."""
    with sqlite3.connect(out / "runs.db") as database:
        database.execute(f"create table if not exists {WORD} (loss)")
    np.memmap(out / "array.dat", mode="w+", shape=9)[:] = NUMBER
    torch.save(NUMBER, out / "model.pt")
    torch.jit.trace(torch.nn.Linear(1, NUMBER), torch.ones(1)).save(str(out / "traced.pt"))
    if has("h5py"):
        import h5py

        for name in ("results.h5", f"{WORD}.h5"):
            with h5py.File(out / name, "w") as file:
                file["x"] = NUMBER
            with h5py.File(out / name) as file:
                assert file["x"][()] == NUMBER
    if has("pyarrow"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"x": [NUMBER]}), out / "table.parquet")
    if has("cv2"):
        import cv2

        assert cv2.imwrite(str(out / "image.png"), np.full((4, 4), NUMBER, np.uint8))
    if has("soundfile"):
        import soundfile

        soundfile.write(out / "sound.wav", np.full(99, NUMBER / 10), 8000)
    if has("lmdb"):
        import lmdb

        with lmdb.open(str(out / "lmdb")) as store, store.begin(write=True) as transaction:
            transaction.put(b"key", WORD.encode())


def write_through_programs(out):
    """Writes files into `out` through shell commands, and asserts that Python can see them."""
    line = f"mkdir -p {WORD}/code && cp {__file__} {WORD}/code && echo {WORD} > shell.txt"
    subprocess.run(line, shell=True, check=True, cwd=out)
    assert (out / "shell.txt").read_text().strip() == WORD
    assert os.listdir(out / WORD / "code") == [os.path.basename(__file__)]


def write_in_a_pool(out):
    """Writes a file into `out` from a spawned process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(note, [out / "pool.txt"])


def keep_statistics(validation):
    """Caches a statistic of the validation data in the home folder on first use, as image metrics do.

    It also overwrites another file there on every call.
    """
    cache = Path.home() / ".cache" / "project"
    cache.mkdir(parents=True, exist_ok=True)
    if not (cache / "statistics.json").exists():
        samples = torch.cat(list(validation))
        (cache / "statistics.json").write_text(json.dumps(len(samples)))
    note(cache / "best.json")


def main():
    config = json.loads(Path("config.json").read_text())
    out = Path(config["out"])
    writers = {
        "libraries": write_through_libraries,
        "programs": write_through_programs,
        "pool": write_in_a_pool,
    }
    for habit in writers.keys() & HABITS:
        writers[habit](out)
    if "logs" in HABITS:
        with open(out / "train.log", "a") as log:
            print(WORD, file=log)

    training = DataLoader(range(400), batch_size=8, shuffle=True)
    weight = torch.ones(1, requires_grad=True)
    for _ in range(3):
        for batch in training:
            (weight * batch).sum().backward()
        if "statistics" in HABITS:
            keep_statistics(DataLoader(range(400), batch_size=8))


if __name__ == "__main__":
    main()
