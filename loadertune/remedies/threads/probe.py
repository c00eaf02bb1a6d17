"""Finds out whether several threads may read one dataset at once, and what they would gain.

A rare race escapes any number of trial reads. So threads are ruled out by anything that two reads share:
a global generator that they seed, state that they change, a place in an open file, or a native object. Only
a dataset that passes all of that is also read on threads, and compared with what it gave one at a time.
"""

import inspect
import sys
import textwrap
import timeit
from types import CodeType, SimpleNamespace
from typing import Any

from torch.utils.data import Subset

from loadertune.analysis.effects import effects_of, lasting_changes
from loadertune.analysis.source import is_library
from loadertune.machine import processes
from loadertune.remedies.threads import ThreadTraits
from loadertune.remedies.threads.printed import Threaded
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.generator_resets import could_reset
from loadertune.trial.inspecting.sample_state import SampleState, fingerprint, is_memoized
from loadertune.trial.inspecting.traits import Inspection
from loadertune.trial.inspecting.watched_reads import WatchedReads, read_hashes
from loadertune.trial.reading import fields
from loadertune.trial.tracebacks import headline

_PER_PROCESS_FUNCTIONS = {"getpid", "chdir"}
# The native objects of these modules may be read by several threads at once.
_SAFE_MODULES = {
    "builtins",
    "collections",
    "functools",
    "numpy",
    "pandas",
    "pathlib",
    "pyarrow",
    "re",
    "torch",
}
_THREADS = 8
_ROUNDS = 2
_SWITCH_SECONDS = 1e-5  # Switching between threads this often makes a race far more likely to show.


def probe(inspection: Inspection) -> ThreadTraits:
    """Returns the reason that threads are unsafe for this dataset, or else how much faster they read."""
    watched = inspection.watched
    if inspection.built.loader.batch_sampler is None:
        return ThreadTraits(against_threads="the loader makes no batches", draws=watched.draws)
    if inspection.why_unsearched:
        return ThreadTraits(against_threads=inspection.why_unsearched, draws=watched.draws)

    reason = _what_reads_share(watched, inspection.other_keys)
    if reason is None and inspection.request.is_thorough:
        reason = _fault_on_threads(watched)
    if reason is not None:
        return ThreadTraits(against_threads=reason, draws=watched.draws)

    gain = 1.0
    if inspection.request.is_thorough:
        gain = _measure_gain(watched)
    return ThreadTraits(thread_gain=gain, draws=watched.draws)


def _what_reads_share(watched: WatchedReads, other_keys: list[Any]) -> str | None:
    """Returns the reason that two threads could not safely read samples at once, or None if none shows.

    `watched` records what the dataset did while a few samples were read. `other_keys` are the indices of
    further samples, which are read here to see what a first read changes.
    """
    if _reads_batches(watched.dataset):
        return "the dataset reads whole batches already"

    state = SampleState(watched.dataset)
    global_values = {name: module.get(name) for (_, name), module in state.globals.items()}
    if watched.resets_a_generator or could_reset(state, watched.ran):
        return "the dataset seeds or rewinds a global generator as it reads, which all threads share"

    offsets_before = set(processes.read_offsets().values())
    changed = watched.advanced or _written_in_the_code(watched, state)
    if not changed:
        changed = _changed_by_reading(watched, state, global_values, other_keys)
    if changed:
        return f"the dataset changes `{changed[0]}` as it reads"

    moved_offsets = set(processes.read_offsets().values()) - offsets_before
    moved_files = [path for path, _ in moved_offsets]
    file = min(moved_files, default=watched.shared_file)
    if file:
        return f"the dataset keeps {file} open, and threads would share their place in it"

    for function in state.users_functions:
        if effects_of(function).words & _PER_PROCESS_FUNCTIONS:
            return "the dataset counts on having its process to itself"

    if watched.varying:
        native = _native_part(watched.dataset)
        if native:
            return f"`{native}` may keep native state, and random samples would hide a race for it"
    return None


def _reads_batches(dataset: Any) -> bool:
    """Returns True if the dataset, inside any Subsets, has a `__getitems__` to read a batch at once."""
    # A Subset has a __getitems__ of its own, which only passes the keys on.
    if isinstance(dataset, Subset):
        return _reads_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def _written_in_the_code(watched: WatchedReads, state: SampleState) -> list[str]:
    """Returns the names of the shared variables and attributes that the user's dataset code assigns to.

    Threads would race for those. This reads the source, since a write may happen only once, in a rare branch,
    or for a moment.
    """
    methods = {function for name, function in state.methods if name != "__init__"}
    written = []
    methods_not_run = set()
    for function in state.users_functions:
        is_a_method = function in methods
        for change in lasting_changes(function, is_a_method=is_a_method):
            written.append(change.name)
        if is_a_method and function.__code__ not in watched.ran:
            methods_not_run.add(function.__code__)

    codes = {function.__code__ for function in state.users_functions}
    codes.update(filter(_is_a_function_of_the_users, watched.ran))
    for code in codes:
        for assignment in effects_of(code).assignments:
            if assignment.scope != "attribute":
                is_shared = True  # It is a global, or a variable of a closure.
            elif code in watched.selves:
                # An attribute that the method's own object lacks belongs to another, such as the sample.
                is_shared = hasattr(watched.selves[code], assignment.name)
            else:
                is_shared = code in methods_not_run
            if is_shared:
                written.append(assignment.name)
    return sorted(written)


def _is_a_function_of_the_users(code: CodeType) -> bool:
    """Returns True if this is the code of a function that the user wrote.

    The body of a module or a class is not, though it runs if a read imports something.
    """
    is_a_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    return is_a_function and not is_library(code.co_filename)


def _changed_by_reading(
    watched: WatchedReads, state: SampleState, global_values: dict[str, Any], keys: list[Any]
) -> list[str]:
    """Reads these samples, and returns the names of the values that this changed.

    It watches the dataset, and the class attributes, globals and closure variables that its code uses.
    """
    class_attributes = {}
    for part in watched.selves.values():
        for base in type(part).__mro__:
            for name, value in vars(base).items():
                if name in state.names:
                    class_attributes[name] = value
    outside = SimpleNamespace(**(class_attributes | global_values | watched.enclosed))

    def snapshot() -> dict[str, object]:
        """Returns a fingerprint of each watched value, by its attribute path."""
        fingerprints: dict[str, object] = {}
        for root in (watched.dataset, outside):
            for path, part in attributes.walk(root):
                fingerprints[path] = fingerprint(part)
        return fingerprints | attributes.state_of(outside)

    before = snapshot()
    read_hashes(watched.dataset, keys, seed=2)
    changed = [path for path, now in snapshot().items() if before.get(path) != now]
    # A memoized function hands the same object, such as an open shard, to every thread.
    memoized = [name for name, value in vars(outside).items() if is_memoized(value)]
    return changed + memoized


def _native_part(dataset: Any) -> str | None:
    """Returns the attribute path of an object in the dataset that is written in C, or None.

    Such an object may keep state that Python cannot see. Those of packages that are known to be safe for
    threads to read, such as NumPy, are skipped.
    """
    for path, part in attributes.walk(dataset):
        kind = type(part)
        is_written_in_python = hasattr(part, "__dict__") or hasattr(kind, "__slots__")
        is_native = kind.__module__ == "ctypes" or not is_written_in_python
        package = kind.__module__.partition(".")[0]
        if is_native and package not in _SAFE_MODULES:
            return path
    return None


def _fault_on_threads(watched: WatchedReads) -> str | None:
    """Reads the samples in `watched` again on threads, and describes any error or changed value."""
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        for _ in range(_ROUNDS):
            samples = Threaded(watched.dataset, _THREADS).__getitems__(watched.keys)
            field = _first_field_that_differs(samples, watched)
            if field is not None:
                return f"`sample{field}` differed when threads read at once"
    except Exception as error:
        return f"reading on threads raised {textwrap.shorten(headline(error), 100)}"
    finally:
        sys.setswitchinterval(usual_interval)
    return None


def _first_field_that_differs(samples: list[Any], watched: WatchedReads) -> str | None:
    """Returns the first field in which these samples differ from those that `watched` read without threads.

    A field is one value inside a sample, such as `[0]`. Those that are random anyway are skipped. It returns
    None if all the others are equal.
    """
    for sample, expected in zip(samples, watched.samples, strict=True):
        hashes = fields.hashes_of(sample)
        for field in expected:
            if field not in watched.varying and hashes.get(field) != expected[field]:
                return field
    return None


def _measure_gain(watched: WatchedReads) -> float:
    """Returns how many times faster the samples are read on threads than one after another.

    This has to be timed, since no formula can tell how often the dataset's code releases the GIL.
    """
    threaded = Threaded(watched.dataset, _THREADS)

    def read_in_turn() -> list[Any]:
        return [watched.dataset[key] for key in watched.keys]

    def read_on_threads() -> list[Any]:
        return threaded.__getitems__(watched.keys)

    seconds_in_turn = min(timeit.repeat(read_in_turn, repeat=2, number=1))
    seconds_on_threads = min(timeit.repeat(read_on_threads, repeat=2, number=1))
    return seconds_in_turn / seconds_on_threads
