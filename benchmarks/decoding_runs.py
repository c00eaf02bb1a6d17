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
    """Returns the answer's snippet, its settings and the seconds that the whole command took."""
    saved = Path(folder, "result.json")
    command = [sys.executable, "-m", "loadertune", f"decoding:{name}", "--output", saved]
    command += ["--batch-size", str(BATCH_SIZES[name]), "--epochs", str(EPOCHS), *options]
    began = time.perf_counter()
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    seconds = time.perf_counter() - began
    settings = json.loads(saved.read_text())["recommendation"]["settings"]
    return done.stdout, settings, seconds


def with_keywords(keywords):
    return lambda dataset, batch_size: DataLoader(dataset, batch_size, shuffle=True, **keywords)


def with_snippet(snippet, folder):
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
    def make_loader(dataset, batch_size):
        from monai.data import CacheDataset

        cached = CacheDataset(dataset.paths, dataset.transform, num_workers=2, progress=False)
        return DataLoader(cached, batch_size, shuffle=True, **keywords)

    return make_loader


class SpdlPhotos:
    """Decodes and scales with SPDL's own FFmpeg pipeline. It has no random crop, and gives other pixels."""

    def __init__(self, dataset, batch_size):
        self.paths = [path for path, _ in dataset.samples]
        self.batch_size = batch_size
        self.mean = torch.tensor(decoding.MEAN)[:, None, None]
        self.std = torch.tensor(decoding.STD)[:, None, None]

    def load(self, paths):
        import spdl.io

        images = spdl.io.to_torch(spdl.io.load_image_batch(paths, width=224, height=224, pix_fmt="rgb24"))
        floats = images.permute(0, 3, 1, 2).contiguous().float()
        return floats.div_(255).sub_(self.mean).div_(self.std)

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(self.paths).aggregate(self.batch_size)
        pipeline = builder.pipe(self.load, concurrency=2).add_sink(2).build(num_threads=2)
        with pipeline.auto_stop():
            yield from pipeline


def read_pages(batch):
    """Reads every page of a batch, as a copy to a device would."""
    if isinstance(batch, torch.Tensor):
        torch.empty(0, dtype=torch.uint8).set_(batch.untyped_storage()).numpy()[::4096].sum()
    else:
        for part in batch:
            read_pages(part)


def seconds_of(make_loader, dataset, batch_size, epochs=EPOCHS):
    ours, theirs = multiprocessing.Pipe()

    def run():
        began = time.perf_counter()
        loader = make_loader(dataset, batch_size)
        for _ in range(epochs):
            for batch in loader:
                read_pages(batch)
        del loader, batch
        theirs.send(time.perf_counter() - began)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    theirs.close()
    seconds = ours.recv()
    process.join()
    return seconds


def contenders_for(name, dataset, folder):
    """Returns each contender's way to make a loader, and prints what loadertune answered."""
    batch_size = BATCH_SIZES[name]
    keywords = min(KEYWORDS, key=lambda tried: seconds_of(with_keywords(tried), dataset, batch_size, 3))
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
    for label, words in options.items():
        snippet, settings, seconds = tune(name, words, folder)
        answer = ", ".join([f"{settings['num_workers']} workers", *settings["remedies"]])
        print(f"  {label}: {answer}; tuned in {seconds:.0f} s")
        contenders[label] = with_snippet(snippet, folder)
    return contenders


def measure(name, rounds):
    """Prints each contender's time, and returns that of `--cache` over the best keywords'."""
    dataset = getattr(decoding, name)()
    gc.freeze()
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
        print(f"  {label:24} {seconds:6.2f} s ({spread}) {seconds / medians['keywords']:.2f}", flush=True)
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
