"""Names what went wrong in a trial, and rules out the settings that would meet it again.

A failure costs one trial. Its finding bans the whole region of settings that would fail in the same way, so
that the search goes on elsewhere.
"""

from collections.abc import Iterator
from dataclasses import replace

from loadertune import remedies
from loadertune.checks import CHECKS
from loadertune.checks.judging import memory
from loadertune.findings import table
from loadertune.findings.failures import NOT_PICKLABLE, REMEDY_FAILED, SLOW_SHUTDOWN
from loadertune.findings.notes import SLOW_START
from loadertune.results import (
    CONTEXTS,
    PICKLING,
    Ban,
    Context,
    Failure,
    Finding,
    Settings,
    Start,
    Trial,
    Workload,
)
from loadertune.results.finding import NO_WORKERS
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.units import format_seconds, listed

_SLOW_START_SECONDS = 0.3
# The key is what the hanging worker waits on, or None if that is unknown.
_WHY_A_FORK_HANGS = {
    "pool": "A forked worker inherits the pool, but not its threads. Make one in each process.",
    "queue": "A forked worker inherits the queue, but not its thread. Start one in each process.",
    "lock": "A forked worker inherits a lock as it was, without the thread that would release it.",
    "socket": "Forked workers share a connection that was opened before them. Connect in each process.",
    None: "A forked worker inherits its parent's objects, but not the threads that serve them.",
}


def findings_of(trials: list[Trial]) -> Iterator[Finding]:
    """Yields a finding for each timed trial that failed, unless it only ran out of time."""
    for trial in trials:
        if trial.failure:
            fewer_worked = _fewer_workers_worked(trial.settings, trials)
            yield from of_failure(trial.settings, trial.failure, fewer_worked)


def _fewer_workers_worked(failed: Settings, trials: list[Trial]) -> bool:
    """Returns True if a trial with the same start method as `failed`, and fewer workers, ran well."""
    for trial in trials:
        has_same_context = trial.settings.multiprocessing_context == failed.multiprocessing_context
        if trial.ok and has_same_context and trial.settings.num_workers < failed.num_workers:
            return True
    return False


def of_failure(settings: Settings, failure: Failure, fewer_worked: bool) -> Iterator[Finding]:
    """Yields the finding for a loader that failed under these settings, unless it only ran out of time.

    `fewer_worked` is True if a trial with the same start method and fewer workers ran well.
    """
    # A trial that the budget cut off says nothing against its settings.
    if failure.code != "out-of-time":
        yield _explain(settings, failure, fewer_worked)


def _explain(settings: Settings, failure: Failure, fewer_worked: bool) -> Finding:
    """Returns a finding that says why these settings failed, and bans those that would fail alike."""
    if failure.code == "not-picklable":
        return _not_picklable(failure)

    for check in CHECKS:
        cause = check.explain_failure(settings, failure)
        if cause is not None:
            return cause

    what_happened = failure.message.rstrip(".")
    message = f"With {settings}: {what_happened}."
    speed_ups = [remedy.name for remedy in remedies.used_by(settings) if remedy.is_speed_up or remedy.flag]
    if speed_ups:
        message += f" So {listed(speed_ups)} was not offered."
        return REMEDY_FAILED.finding(message, bans=[Ban(min_workers=0, remedies=tuple(speed_ups))])

    ban = _ban_after(settings, failure, fewer_worked)
    fix = memory.HOW_TO_LIFT.get(failure.code, failure.traceback)
    if failure.code == "hang" and settings.multiprocessing_context == "fork":
        message += " " + _WHY_A_FORK_HANGS.get(failure.attribute, _WHY_A_FORK_HANGS[None])
    if failure.attribute == "collate_fn":
        message += " If samples cannot be stacked, give --collate-fn module:name, or --batch-size none."
    if "AF_UNIX" in failure.message:
        message += " Workers hand tensors over through a socket in TMPDIR, whose path is too long."
        fix = "export TMPDIR=/tmp"
        ban = Ban()
    if failure.code == "worker-died" and "Killed" in failure.message:
        message += " That is usually the system ending a process for lack of memory."
    # A limit that was only projected is a note, but one that ended a trial is a problem.
    kind = table.kind_named(failure.code)
    return kind.finding(message, level="problem", fix=fix, bans=[ban])


def _ban_after(settings: Settings, failure: Failure, fewer_worked: bool) -> Ban:
    """Returns a ban on the settings that would fail in the same way as these did."""
    context = settings.multiprocessing_context
    ban = NO_WORKERS
    if context is not None:
        ban = Ban(min_workers=settings.num_workers, contexts=(context,))
    ban = replace(ban, pinned=settings.pin_memory)

    if failure.code in memory.HOW_TO_LIFT:
        # The machine ran out of something, as it would under any start method and with any longer queue.
        cure = remedies.cure_for(failure.code)
        cure_name = cure.name if cure else None
        return replace(ban, contexts=CONTEXTS, min_prefetch=settings.prefetch_factor, unless_remedy=cure_name)

    ban = replace(ban, remedies=remedies.changing_loading(settings))
    if failure.code != "error" and settings.num_workers > 0 and not fewer_worked:
        # A hang or a crash is slow to show, so it costs too much to learn whether fewer workers would do.
        ban = replace(ban, min_workers=1)
    return ban


def _not_picklable(failure: Failure) -> Finding:
    """Returns the finding for a batch, or a part of the dataset, that could not be pickled."""
    if failure.attribute == "batch":
        message = f"Workers cannot send a batch ({failure.message}). Return tensors, arrays or plain values."
        return NOT_PICKLABLE.finding(message, bans=[Ban()])

    what = f"`{failure.attribute}`" if failure.attribute else "the dataset"
    message = (
        f"Spawn and forkserver, the defaults on macOS and Windows, cannot pickle {what} ({failure.message})."
    )
    if "lambda" in failure.message or "local" in failure.message:
        message += " Define it at the top level of a module."
    else:
        message += " Make it in each process, on first use, or leave it out in `__getstate__`."
    return NOT_PICKLABLE.finding(message, bans=[Ban(contexts=PICKLING)])


def slow_start(starts: list[Start], context: Context, is_wrapped: bool = False) -> Finding | None:
    """Returns a note that divides a slow worker start into imports and pickling, or None if it is quick.

    `starts` are timings of worker starts, of which the first with one worker and this start method is used.
    `is_wrapped` is True if the answer wraps the dataset. The note then leaves out the remark that a large
    pickled dataset makes workers start one after another.
    """
    of_one_worker = [start for start in starts if start.settings == Settings(1, context)]
    if not of_one_worker or context == "fork":
        return None
    start = of_one_worker[0]
    seconds = start.server_seconds + start.blocked_seconds + start.ready_seconds
    if seconds < _SLOW_START_SECONDS:
        return None

    # Only pickling can be timed. Unpickling costs about as much again.
    pickling = min(seconds, 2 * start.pickling_seconds)
    imports = seconds - pickling
    message = (
        f"A {context} worker takes {format_seconds(seconds)} to start: about {format_seconds(imports)}"
        f" for imports and {format_seconds(pickling)} to pickle and unpickle the dataset. Your script's own"
        " imports come on top."
    )
    if start.blocked_seconds > seconds / 2 and not is_wrapped:
        message += " Workers start one after another, because the pickled dataset outgrows a pipe."
    if pickling > seconds / 4:
        message += " Arrays or tensors pickle far faster than lists of Python objects."
    return SLOW_START.finding(message)


def _first_slow_shutdown(trials: list[Trial], starts: list[Start]) -> tuple[Settings, float] | None:
    """Returns the settings and the seconds of the first shutdown in which torch had to wait for a worker."""
    for trial in trials:
        if trial.stalled_workers:
            return trial.settings, trial.epochs[-1].shutdown
    for start in starts:
        if start.stalled:
            return start.settings, start.shutdown_seconds
    return None


def slow_shutdown(trials: list[Trial], starts: list[Start], workload: Workload, mac: bool) -> Finding | None:
    """Returns a finding that explains why torch had to wait for workers to exit, or None if it never had.

    `mac` is True if macOS's rules apply, under which the cause for spawned workers is known.
    """
    stalled = _first_slow_shutdown(trials, starts)
    if stalled is None:
        return None
    settings, seconds = stalled
    message = (
        f"With {settings}, each shutdown takes {format_seconds(seconds)}: torch waits {JOIN_TIMEOUT:.0f} s"
        " for each worker's exit."
    )

    cure = remedies.cure_for(SLOW_SHUTDOWN.code)
    assert cure
    with_cure = [trial for trial in trials if cure.name in trial.settings.remedies]
    cure_worked = any(trial.ok and not trial.stalled_workers for trial in with_cure)
    if settings.multiprocessing_context == "spawn" and (mac or cure_worked):
        message += (
            " Under the file_system sharing strategy, the only one on macOS, a spawned worker starts"
            " torch_shm_manager, which inherits the pipe that signals the worker's exit. The cure is"
            " forkserver, or a `worker_init_fn` that makes descriptors non-inheritable."
        )
        if not cure_worked:
            return SLOW_SHUTDOWN.finding(message)
        code = cure.code(settings, workload)[0].in_worker
        _comment, _, statements = code.partition("\n")
        return SLOW_SHUTDOWN.finding(message, fix=statements.rstrip())

    message += (
        " It was still running by then. That is usually a thread or child process that the dataset"
        " started, which should be a daemon"
    )
    if settings.multiprocessing_context != "fork":
        message += ", or a large copy of the dataset being freed"
    return SLOW_SHUTDOWN.finding(f"{message}.")
