"""Tunes nine decoding pipelines, and times ten epochs of each answer beside the best keywords. Linux only.

    python benchmarks/decoding_runs.py [--rounds N] [WORKLOAD ...]

It needs the environment of `./dev test-vision`. SPDL takes part if it is installed, and needs FFmpeg.

Every run is a fork of this process, which has imported the libraries, so a run's time is that of its set-up
lines, its epochs and its workers' exit. The contenders take turns. Each figure is the median of the rounds.
"""

import argparse
import gc
import importlib
import importlib.util
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from whole_run import CASES, ENVIRONMENT

sys.path.append(str(CASES))
decoding = importlib.import_module("decoding")

EPOCHS = 10
PAGE_BYTES = 4096
BATCH_SIZES = {
    "imagenet_train": 32,
    "imagenet_val": 32,
    "finetune_v2": 32,
    "large_resized": 16,
    "Segmented": 32,
    "AlbumentedResized": 32,
    "Mosaic": 32,
    "Speech": 16,
    "Volumes": 2,
}
KEYWORDS = [
    {"num_workers": 0},
    {"num_workers": 2, "persistent_workers": True},
    {"num_workers": 4, "persistent_workers": True},
]
OPTIONS = {"--cache": ["--cache", "2GB"]}
# The decoded photos take 290 MB, so the smaller cache holds a quarter of them.
IMAGENET_OPTIONS = {"--wrap": ["--wrap"], "a quarter": ["--cache", "70MB"]}


def tune(name, options, folder):
    """Tunes a pipeline with the loadertune command, to which it adds the arguments in `options`.

    Returns the answer's snippet, its settings and the seconds that the whole command took.
    """
    saved = Path(folder, "result.json")
    command = [sys.executable, "-m", "loadertune", f"decoding:{name}", "--output", saved]
    command += ["--batch-size", str(BATCH_SIZES[name]), "--epochs", str(EPOCHS), *options]
    began = time.perf_counter()
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - began
    result = json.loads(saved.read_text())
    settings = result["recommendation"]["settings"]
    return done.stdout, settings, seconds


def with_keywords(keywords):
    """Returns a function that makes a plain DataLoader with these keywords."""
    return lambda dataset, batch_size: DataLoader(dataset, batch_size, shuffle=True, **keywords)


def with_snippet(snippet, folder):
    """Returns a function that imports loadertune's snippet from `folder`, and makes a DataLoader with it."""

    def make_loader(dataset, batch_size):
        Path(folder, "loader_settings.py").write_text(snippet)
        sys.path.append(folder)
        sys.dont_write_bytecode = True
        answer = importlib.import_module("loader_settings")
        if hasattr(answer, "wrap_dataset"):
            dataset = answer.wrap_dataset(dataset)
        return DataLoader(dataset, batch_size, shuffle=True, **answer.loader_kwargs)

    return make_loader


def with_monais_cache(keywords):
    """Returns a function that fills MONAI's CacheDataset, and makes a DataLoader with these keywords."""

    def make_loader(dataset, batch_size):
        from monai.data import CacheDataset

        cached = CacheDataset(dataset.paths, dataset.transform, num_workers=2, progress=False)
        return DataLoader(cached, batch_size, shuffle=True, **keywords)

    return make_loader


class SpdlPhotos:
    """A loader that decodes and scales photos with SPDL's own FFmpeg pipeline.

    It does no random crop, and its pixels differ from the dataset's.
    """

    def __init__(self, dataset, batch_size):
        self.paths = [path for path, _ in dataset.samples]
        self.batch_size = batch_size
        self.mean = torch.tensor(decoding.MEAN)[:, None, None]
        self.std = torch.tensor(decoding.STD)[:, None, None]

    def load(self, paths):
        """Decodes the files into one normalised batch of floats, with the channels first."""
        import spdl.io

        decoded = spdl.io.load_image_batch(paths, width=224, height=224, pix_fmt="rgb24")
        images = spdl.io.to_torch(decoded)
        floats = images.permute(0, 3, 1, 2).contiguous().float()
        return floats.div_(255).sub_(self.mean).div_(self.std)

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(self.paths).aggregate(self.batch_size)
        pipeline = builder.pipe(self.load, concurrency=2).add_sink(2).build(num_threads=2)
        with pipeline.auto_stop():
            yield from pipeline


def read_pages(batch):
    """Reads one byte of every memory page of a batch, so that it is paged in as by a copy to a GPU."""
    if isinstance(batch, torch.Tensor):
        raw_bytes = torch.empty(0, dtype=torch.uint8).set_(batch.untyped_storage())
        raw_bytes.numpy()[::PAGE_BYTES].sum()
    else:
        for part in batch:
            read_pages(part)


def seconds_of(make_loader, dataset, batch_size, epochs=EPOCHS):
    """Makes a loader and reads `epochs` epochs in a forked process. Returns the seconds that this took."""
    receiver, sender = multiprocessing.Pipe()

    def run():
        began = time.perf_counter()
        loader = make_loader(dataset, batch_size)
        for _ in range(epochs):
            for batch in loader:
                read_pages(batch)
        del loader, batch  # This stops persistent workers, whose exit is part of the run.
        sender.send(time.perf_counter() - began)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    sender.close()
    seconds = receiver.recv()
    process.join()
    return seconds


def contenders_for(name, dataset, folder):
    """Returns each contender's function that makes a loader, by name.

    This finds the best plain keywords and runs loadertune, and prints the settings from both.
    """
    batch_size = BATCH_SIZES[name]

    def short_run_seconds(keywords):
        return seconds_of(with_keywords(keywords), dataset, batch_size, epochs=3)

    keywords = min(KEYWORDS, key=short_run_seconds)
    print(f"{name}: the best keywords are {keywords}")
    contenders = {"keywords": with_keywords(keywords)}

    options = dict(OPTIONS)
    if name == "imagenet_train":
        options |= IMAGENET_OPTIONS
        if importlib.util.find_spec("spdl"):
            contenders["SPDL"] = SpdlPhotos
    if name == "Volumes":
        contenders["CacheDataset"] = with_monais_cache(KEYWORDS[0])
        contenders["CacheDataset, 2 workers"] = with_monais_cache(KEYWORDS[1])
    for label, arguments in options.items():
        snippet, settings, seconds = tune(name, arguments, folder)
        workers = settings["num_workers"]
        answer = ", ".join([f"{workers} workers", *settings["remedies"]])
        print(f"  {label}: {answer}; tuned in {seconds:.0f} s")
        contenders[label] = with_snippet(snippet, folder)
    return contenders


def measure(name, rounds):
    """Times and prints every contender on one pipeline.

    Returns the time with `--cache`, divided by the time with the best plain keywords.
    """
    dataset = getattr(decoding, name)()
    gc.freeze()  # Otherwise the garbage collector would make each fork copy this process's pages.
    with tempfile.TemporaryDirectory() as folder:
        contenders = contenders_for(name, dataset, folder)
        runs = {label: [] for label in contenders}
        order = list(contenders)
        for _ in range(rounds):
            for label in order:
                runs[label].append(seconds_of(contenders[label], dataset, BATCH_SIZES[name]))
            order.reverse()

    medians = {label: statistics.median(seconds) for label, seconds in runs.items()}
    for label, seconds in medians.items():
        spread = f"{min(runs[label]):.2f} to {max(runs[label]):.2f}"
        ratio = seconds / medians["keywords"]
        print(f"  {label:24} {seconds:6.2f} s ({spread}) {ratio:.2f}", flush=True)
    return medians["--cache"] / medians["keywords"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=list(BATCH_SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ratios = [measure(name, arguments.rounds) for name in arguments.names]
    print(f"The geometric mean with --cache is {statistics.geometric_mean(ratios):.3f}.")


if __name__ == "__main__":
    main()
