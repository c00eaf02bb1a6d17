"""tune(): what the command line calls, and Python programs too."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

from loadertune.errors import LoadertuneError
from loadertune.model.options import Options
from loadertune.model.result import Result
from loadertune.model.target import parse_target
from loadertune.model.units import parse_duration, parse_size
from loadertune.report import files
from loadertune.report.progress import Progress
from loadertune.report.terminal import stderr_console


def tune(
    target: str,
    *,
    batch_size: int | Literal["default"] | None = "default",
    collate_fn: str | None = None,
    shuffle: bool = True,
    epochs: int = 10,
    batches: int | None = None,
    step_time: str | float = 0.0,
    budget: str | float = 60.0,
    max_workers: int | None = None,
    max_memory: str | int | None = None,
    contexts: str | Sequence[str] | None = None,
    like: str | None = None,
    sampler: str = "structured",
    remedies: bool = True,
    out_of_order: bool = False,
    study: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    verbose: bool = False,
) -> Result:
    """Finds the fastest DataLoader settings that still deliver `target`'s data.

    `target` is "module:name" or "path/to/file.py:name", and each argument means what the command line's
    option of that name does. Durations are seconds or text such as "50ms"; sizes are bytes or text such as
    "8GB". `progress` and `verbose` write to standard error.

    Raises LoadertuneError for a wrong call, and when nothing can load the data. After Ctrl-C it returns
    the best so far, with `interrupted` set.
    """
    if not isinstance(target, str) or not isinstance(collate_fn, str | None):
        raise LoadertuneError(
            'The target and collate_fn are given by name, as in "my_data:MyDataset" or "my_data:make_loader",'
            " because trials build them in processes of their own."
        )
    if isinstance(contexts, str):
        contexts = [name.strip() for name in contexts.split(",") if name.strip()]
    options = Options(
        target=parse_target(target),
        batch_size=batch_size,
        collate_fn=None if collate_fn is None else parse_target(collate_fn, "--collate-fn"),
        shuffle=shuffle,
        epochs=epochs,
        batches=batches,
        step_seconds=parse_duration(step_time, "--step-time"),
        budget_seconds=parse_duration(budget, "--budget"),
        max_workers=max_workers,
        max_memory=None if max_memory is None else parse_size(max_memory, "--max-memory"),
        contexts=None if contexts is None else cast(Any, tuple(contexts)),
        like=cast(Any, like),
        sampler=cast(Any, sampler),
        remedies=remedies,
        out_of_order=out_of_order,
        study=None if study is None else Path(study),
    )
    files.check_distinct({"--output": output, "--study": study})
    for option, path in (("--output", output), ("--study", study)):
        if path is not None:
            files.check_writable(Path(path), option)

    from loadertune.tuning import pipeline  # late, so that --help and `show` need no Optuna

    with Progress(stderr_console() if progress or verbose else None, live=not verbose) as listener:
        result = pipeline.run(options, listener, listener.host_output if verbose else None)
    if output is not None:
        files.save(result, Path(output))
    return result
