"""tune() and check(), for programs, notebooks and tests."""

import functools
import importlib.util
import multiprocessing.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from loadertune import results
from loadertune.answer.pasting import module_name, pasting
from loadertune.answer.snippet import snippet_as_module
from loadertune.errors import LoadertuneError
from loadertune.history import store
from loadertune.options import CHECK_OPTIONS, OPTIONS, parse_options
from loadertune.report import checkup, files, page, verdict
from loadertune.report.progress import Progress
from loadertune.report.terminal import stderr_console
from loadertune.results.checkup import CheckResult
from loadertune.target import PickledObject
from loadertune.units import printable


class Result(results.Result):
    """The fields of a result file. In a notebook it shows as a table and a plot."""

    @property
    def kwargs(self) -> dict[str, Any]:
        """The snippet's `loader_kwargs`, remedies included: `DataLoader(dataset, **result.kwargs)`."""
        snippet = self._own_snippet()
        kwargs = dict(_pasted(snippet)["loader_kwargs"])
        if "worker_init_fn" in kwargs:  # in a form that spawned workers can unpickle
            kwargs["worker_init_fn"] = functools.partial(_init_worker, snippet)
        return kwargs

    def wrap_dataset(self, dataset: Any) -> Any:
        """The snippet's function of that name. Where it has none, the dataset as it is."""
        wrap = _pasted(self._own_snippet()).get("wrap_dataset")
        return wrap(dataset) if wrap else dataset

    def _own_snippet(self) -> str:
        return snippet_as_module(self.recommendation.settings, self.workload)

    def __repr__(self) -> str:
        return f"<loadertune.Result: {printable(str(verdict.verdict_of(self)))}>"

    def _repr_html_(self) -> str:
        return page.for_notebook(self)


def _pasted(snippet: str) -> Mapping[str, Any]:
    """Definitions go in a module, since workers and the training process pickle them by name."""
    if "def " not in snippet:
        exec(snippet, names := dict[str, Any]())
        return names
    if not importlib.util.find_spec(name := module_name(snippet)):
        pasting(snippet, _folder())
    return vars(importlib.import_module(name))


@functools.cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="loadertune-")
    multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)  # in this process only
    sys.path.append(folder)
    return Path(folder)


def _init_worker(snippet: str, worker_id: int) -> None:
    _pasted(snippet)["loader_kwargs"]["worker_init_fn"](worker_id)


def tune(
    target: object,
    *,
    batch_size: int | Literal["default"] | None = "default",
    collate_fn: str | Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    epochs: int = 10,
    batches: int | None = None,
    step_time: str | float = 0.0,
    ranks: int = 1,
    device: object = None,
    budget: str | float = "auto",
    max_workers: int | None = None,
    max_memory: str | int | None = None,
    contexts: str | Sequence[str] | None = None,
    like: str | None = None,
    sampler: str = "structured",
    remedies: bool = True,
    wrap: bool = False,
    cache: str | int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    out_of_order: bool = False,
    allow: str | Sequence[str] = (),
    study: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    verbose: bool = False,
) -> Result:
    """Finds the fastest DataLoader settings that still deliver `target`'s data.

    `target` is a Dataset or a DataLoader, which is copied and never changed, or a name such as "module:name"
    or "path/to/file.py:name". Each argument means what the command line's option of that name does.
    Durations are seconds or text such as "50ms"; sizes are bytes or text such as "8GB". `progress` and
    `verbose` write to standard error.

    Raises LoadertuneError for a wrong call, and when nothing can load the data. After Ctrl-C it returns
    the best so far, with `interrupted` set.
    """
    given = {name: value for name, value in locals().items() if name in OPTIONS}
    from loadertune.supervisor.start import tune_here  # late, so that importing Result needs no Optuna

    if study is not None and not isinstance(target, str):
        raise LoadertuneError(
            'A study cannot tell one live object from another. Name the target, as in "my_data:make_dataset".'
        )
    given["collate_fn"] = None if collate_fn is None else _sendable(collate_fn)
    options = parse_options(_sendable(target), **given)
    files.check_outputs({"--output": output, "--study": study})
    with Progress(stderr_console() if progress or verbose else None, verbose) as listener:
        result = tune_here(options, listener, listener.echo)
        try:
            store.save(result, options)
        except store.CannotSave as error:
            listener.warn(str(error))
    if output is not None:
        files.save(result, Path(output))
    return Result(**vars(result))


class DataCheckError(AssertionError):
    """`check` has found a problem, or could not verify the data."""

    def __init__(self, result: CheckResult) -> None:
        super().__init__(checkup.as_text(result))
        self.result = result
        self.findings = result.findings  # Each has a `code` and a `message`.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


def check(
    loader: object,
    *,
    workers: int | None = None,
    allow: str | Sequence[str] = (),
    like: str | None = None,
    ranks: int = 1,
    batch_size: int | Literal["default"] | None = "default",
    collate_fn: str | Callable[[Any], Any] | None = None,
    shuffle: bool = True,
    epochs: int = 10,
    batches: int | None = None,
    budget: str | float = "auto",
    output: str | os.PathLike[str] | None = None,
    verbose: bool = False,
) -> CheckResult:
    """Tests whether a DataLoader's present settings deliver its data. It times nothing, and prints nothing.

    `loader` is a DataLoader, which is left as it was, or a name such as "module:name". A bare Dataset is
    checked with two workers. Each argument means what the option of `loadertune check` with that name does.

    Raises DataCheckError, which is an AssertionError, for a problem. It does so too if the data could not be
    verified, unless `allow` has "unverified". Raises LoadertuneError for a wrong call.
    """
    given = {name: value for name, value in locals().items() if name in CHECK_OPTIONS}
    __tracebackhide__ = True  # pytest then shows the failure at the caller's line.
    files.check_outputs({"--output": output})
    with Progress(stderr_console() if verbose else None, verbose, has_a_best_so_far=False) as listener:
        result = _check(loader, workers, given, listener)
    if output is not None:
        files.save(result, Path(output))
    if result.outcome != "passed":
        raise DataCheckError(result)
    return result


def _check(loader: object, workers: int | None, given: dict[str, Any], listener: Progress) -> CheckResult:
    """The imports are late, so that importing Result does without torch."""
    from loadertune.checkup.target import check_target
    from loadertune.supervisor.start import run_here

    collate_fn = given["collate_fn"]
    if isinstance(loader, str):
        if collate_fn is not None:
            given["collate_fn"] = _sendable(collate_fn)
        return run_here(check_target, parse_options(loader, workers, **given), listener, listener.echo)

    from loadertune.checkup.live import check_live, label_of

    live_collate_fn = None
    if not isinstance(collate_fn, str):
        live_collate_fn = given.pop("collate_fn")
    options = parse_options(label_of(loader), workers, **given)
    return check_live(loader, live_collate_fn, options, listener, listener.echo)


def _sendable(thing: object) -> str | PickledObject:
    if isinstance(thing, str):
        return thing
    from loadertune.trial.building.live_objects import pack  # late: it imports torch

    return pack(thing)
