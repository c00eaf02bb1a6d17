"""The Python API: `tune()` and `check()`, for programs, notebooks and tests."""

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
    """What `tune()` returns. It has the fields of a result file, and a notebook shows it as a report."""

    @property
    def kwargs(self) -> dict[str, Any]:
        """The snippet's `loader_kwargs`, remedies included: `DataLoader(dataset, **result.kwargs)`."""
        snippet = self._snippet_as_module()
        defined = _names_defined_by(snippet)
        kwargs = dict(defined["loader_kwargs"])
        if "worker_init_fn" in kwargs:
            # A spawned worker may be unable to import the snippet's module, so it gets the text itself.
            kwargs["worker_init_fn"] = functools.partial(_init_worker, snippet)
        return kwargs

    def wrap_dataset(self, dataset: Any) -> Any:
        """Return the dataset inside the answer's wrappers, such as a cache, or as it is if there are none."""
        defined = _names_defined_by(self._snippet_as_module())
        wrap = defined.get("wrap_dataset")
        if wrap is None:
            return dataset
        return wrap(dataset)

    def _snippet_as_module(self) -> str:
        """Return the answer's code in a form that runs as a module of its own, with the usual names."""
        can_pin = self.machine.accelerator is not None
        return snippet_as_module(self.recommendation.settings, self.workload, can_pin)

    def __repr__(self) -> str:
        text = str(verdict.verdict_of(self))
        return f"<loadertune.Result: {printable(text)}>"

    def _repr_html_(self) -> str:
        """Return the report that a notebook shows for this result."""
        return page.for_notebook(self)


def _names_defined_by(snippet: str) -> Mapping[str, Any]:
    """Run a snippet, and return its global names.

    A snippet that defines functions is written to a module and imported, because pickle refers to functions
    and classes by their module's name.
    """
    if "def " not in snippet:
        names: dict[str, Any] = {}
        exec(snippet, names)
        return names
    name = module_name(snippet)
    if not importlib.util.find_spec(name):
        pasting(snippet, _folder_for_snippets())
    return vars(importlib.import_module(name))


@functools.cache
def _folder_for_snippets() -> Path:
    """Return a temporary folder that is on `sys.path`, and is deleted when this process ends."""
    folder = tempfile.mkdtemp(prefix="loadertune-")
    # Unlike an atexit handler, this runs when a worker ends too, and only in the process that created it.
    multiprocessing.util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)
    sys.path.append(folder)
    return Path(folder)


def _init_worker(snippet: str, worker_id: int) -> None:
    """Run a snippet's `worker_init_fn` in a DataLoader worker."""
    loader_kwargs = _names_defined_by(snippet)["loader_kwargs"]
    loader_kwargs["worker_init_fn"](worker_id)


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
    """Find the fastest DataLoader settings that still deliver `target`'s data.

    `target` is a Dataset or a DataLoader, which is copied and never changed, or a name such as "module:name"
    or "path/to/file.py:name". Each argument means what the command line's option of that name does.
    Durations are seconds or text such as "50ms"; sizes are bytes or text such as "8GB". `progress` and
    `verbose` write to standard error. The result is also saved in the user's state folder, where
    `loadertune show` and `loadertune compare` find it.

    Raises LoadertuneError for a wrong call, and when nothing can load the data. After Ctrl-C it returns
    the best so far, with `interrupted` set.
    """
    arguments = dict(locals())
    given = {name: value for name, value in arguments.items() if name in OPTIONS}
    # This is imported late, so that importing Result does not import Optuna.
    from loadertune.supervisor.start import tune_here

    if study is not None and not isinstance(target, str):
        raise LoadertuneError(
            'A study cannot tell one live object from another. Name the target, as in "my_data:make_dataset".'
        )
    if collate_fn is not None:
        given["collate_fn"] = _name_or_pickle(collate_fn)
    options = parse_options(_name_or_pickle(target), **given)
    files.check_outputs({"--output": output, "--study": study})

    console = None
    if progress or verbose:
        console = stderr_console()
    with Progress(console, verbose) as listener:
        result = tune_here(options, listener, listener.echo)
        try:
            store.save(result, options)
        except store.CannotSave as error:
            listener.warn(str(error))
    if output is not None:
        files.save(result, Path(output))
    return Result(**vars(result))


class DataCheckError(AssertionError):
    """`check()` raises this if it has found a problem, or could not verify the data."""

    def __init__(self, result: CheckResult) -> None:
        super().__init__(checkup.as_text(result))
        self.result = result
        self.findings = result.findings  # Each has a `code` and a `message`.

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the error by its result, since its constructor does not take the message."""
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
    """Test whether a DataLoader's present settings deliver its data. It times nothing, and prints nothing.

    `loader` is a DataLoader, which is left as it was, or a name such as "module:name". A bare Dataset is
    checked with two workers. Each argument means what the option of `loadertune check` with that name does.

    Raises DataCheckError, which is an AssertionError, for a problem. It does so too if the data could not be
    verified, unless `allow` has "unverified". Raises LoadertuneError for a wrong call.
    """
    arguments = dict(locals())
    given = {name: value for name, value in arguments.items() if name in CHECK_OPTIONS}
    __tracebackhide__ = True  # pytest then shows the failure at the caller's line.
    files.check_outputs({"--output": output})

    console = stderr_console() if verbose else None
    with Progress(console, verbose, has_a_best_so_far=False) as listener:
        result = _check(loader, workers, given, listener)
    if output is not None:
        files.save(result, Path(output))
    if result.outcome != "passed":
        raise DataCheckError(result)
    return result


def _check(loader: object, workers: int | None, given: dict[str, Any], listener: Progress) -> CheckResult:
    """Run the data checks on a loader that is given by its name, or as a live object."""
    # These are imported late, so that importing Result does not import torch.
    from loadertune.checkup.target import check_target
    from loadertune.supervisor.start import run_here

    collate_fn = given["collate_fn"]
    if isinstance(loader, str):
        if collate_fn is not None:
            given["collate_fn"] = _name_or_pickle(collate_fn)
        options = parse_options(loader, workers, **given)
        return run_here(check_target, options, listener, listener.echo)

    from loadertune.checkup.live import check_live, label_of

    # A live collate function is not an option: it goes to the trial process in the same way as the loader.
    live_collate_fn = None
    if not isinstance(collate_fn, str):
        live_collate_fn = given.pop("collate_fn")
    options = parse_options(label_of(loader), workers, **given)
    return check_live(loader, live_collate_fn, options, listener, listener.echo)


def _name_or_pickle(thing: object) -> str | PickledObject:
    """Return a form that can be sent to a trial process: a name as it is, and a live object pickled."""
    if isinstance(thing, str):
        return thing
    from loadertune.trial.building.live_objects import pack  # This is imported late: it imports torch.

    return pack(thing)
