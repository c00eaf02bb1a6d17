"""Names what went wrong in a trial, and rules out the settings that would meet it again."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune import remedies
from loadertune.checks.worker_lost_rank import WorkerLostRank
from loadertune.diagnose import memory
from loadertune.model.units import format_seconds, listed
from loadertune.results import PICKLING, Ban, Context, Failure, Finding, Settings, Start, Trial, Workload
from loadertune.results.finding import NO_WORKERS
from loadertune.results.trial import JOIN_TIMEOUT

_SLOW_START = 0.3
_WHY_A_FORK_HANGS = {  # by what the worker waits on
    "pool": "A forked worker inherits the pool, but not its threads. Make one in each process.",
    "queue": "A forked worker inherits the queue, but not its thread. Start one in each process.",
    "lock": "A forked worker inherits a lock as it was, without the thread that would release it.",
    "socket": "Forked workers share a connection that was opened before them. Connect in each process.",
    None: "A forked worker inherits its parent's objects, but not the threads that serve them.",
}


def of_failure(settings: Settings, failure: Failure, fewer_worked: bool) -> Iterator[Finding]:
    if failure.code == "out-of-time":
        return
    if failure.code == "not-picklable":
        yield _not_picklable(failure)
        return
    workers, context = settings.num_workers, settings.multiprocessing_context
    if lost := WorkerLostRank().behind_failure(settings, failure):
        yield lost
        return
    if speed_ups := [r.name for r in remedies.used_by(settings) if r.is_speed_up or r.flag]:
        message = f"With {settings}: {failure.message.rstrip('.')}. So {listed(speed_ups)} was not offered."
        yield Finding("remedy-failed", message, bans=(Ban(0, remedies=tuple(speed_ups)),))
        return
    ban = NO_WORKERS if context is None else Ban(workers, contexts=(context,))
    ban = replace(ban, pinned=settings.pin_memory, remedies=remedies.changing_loading(settings))
    message, fix = f"With {settings}: {failure.message.rstrip('.')}.", failure.traceback
    if failure.code in memory.HOW_TO_LIFT:
        ban = replace(ban, contexts=Ban().contexts, remedies=(), min_prefetch=settings.prefetch_factor)
        cure = remedies.cure_for(failure.code)
        ban = replace(ban, unless_remedy=cure.name if cure else None)
        fix = memory.HOW_TO_LIFT[failure.code]
    elif failure.code != "error" and workers and not fewer_worked:
        ban = replace(ban, min_workers=1)  # finding out whether fewer would do costs too much
    if failure.code == "hang" and context == "fork":
        message += " " + _WHY_A_FORK_HANGS.get(failure.attribute, _WHY_A_FORK_HANGS[None])
    if failure.attribute == "collate_fn":
        message += " If samples cannot be stacked, give --collate-fn module:name, or --batch-size none."
    if "AF_UNIX" in failure.message:
        message += " Workers hand tensors over through a socket in TMPDIR, whose path is too long."
        fix, ban = "export TMPDIR=/tmp", Ban()
    if failure.code == "worker-died" and "Killed" in failure.message:
        message += " That is usually the system ending a process for lack of memory."
    yield Finding(failure.code, message, "problem", fix, (ban,))


def _not_picklable(failure: Failure) -> Finding:
    if failure.attribute == "batch":
        message = f"Workers cannot send a batch ({failure.message}). Return tensors, arrays or plain values."
        return Finding("not-picklable", message, "problem", bans=(Ban(),))
    what = f"`{failure.attribute}`" if failure.attribute else "the dataset"
    cure = "Define it at the top level of a module."
    if "lambda" not in failure.message and "local" not in failure.message:
        cure = "Make it in each process, on first use, or leave it out in `__getstate__`."
    message = (
        f"Spawn and forkserver, the defaults on macOS and Windows, cannot pickle {what} ({failure.message})."
    )
    return Finding("not-picklable", f"{message} {cure}", "problem", bans=(Ban(contexts=PICKLING),))


def findings_of(trials: list[Trial]) -> Iterator[Finding]:
    for trial in trials:
        context = trial.settings.multiprocessing_context
        if trial.failure:
            fewer_worked = any(
                other.ok
                and other.settings.multiprocessing_context == context
                and other.settings.num_workers < trial.settings.num_workers
                for other in trials
            )
            yield from of_failure(trial.settings, trial.failure, fewer_worked)


def slow_start(starts: list[Start], context: Context, is_wrapped: bool = False) -> Finding | None:
    """Says how a worker's start divides into imports and pickling."""
    timed = next((start for start in starts if start.settings == Settings(1, context)), None)
    if timed is None or context == "fork":
        return None
    start = timed.server_seconds + timed.blocked_seconds + timed.ready_seconds
    if start < _SLOW_START:
        return None
    pickling = min(start, 2 * timed.pickling_seconds)  # unpickling, which we cannot see, costs about as much
    message = (
        f"A {context} worker takes {format_seconds(start)} to start: about {format_seconds(start - pickling)}"
        f" for imports and {format_seconds(pickling)} to pickle and unpickle the dataset. Your script's own"
        " imports come on top."
    )
    if timed.blocked_seconds > start / 2 and not is_wrapped:
        message += " Workers start one after another, because the pickled dataset outgrows a pipe."
    if pickling > start / 4:
        message += " Arrays or tensors pickle far faster than lists of Python objects."
    return Finding("slow-start", message)


def slow_shutdown(trials: list[Trial], starts: list[Start], workload: Workload, mac: bool) -> Finding | None:
    stalled = [(trial.settings, trial.epochs[-1].shutdown) for trial in trials if trial.stalled_workers]
    stalled += [(start.settings, start.shutdown_seconds) for start in starts if start.stalled]
    if not stalled:
        return None
    settings, seconds = stalled[0]
    message = (
        f"With {settings}, each shutdown takes {format_seconds(seconds)}: torch waits {JOIN_TIMEOUT:.0f} s "
        "for each worker's exit. "
    )
    cure = remedies.cure_for("slow-shutdown")
    assert cure
    cured = any(t.ok and not t.stalled_workers and cure.name in t.settings.remedies for t in trials)
    if settings.multiprocessing_context == "spawn" and (mac or cured):
        message += (
            "Under the file_system sharing strategy, the only one on macOS, a spawned worker starts"
            " torch_shm_manager, which inherits the pipe that signals the worker's exit. The cure is"
            " forkserver, or a `worker_init_fn` that makes descriptors non-inheritable."
        )
        lines = cure.code(settings, workload)[0].in_worker.partition("\n")[2].rstrip()  # less its comment
        return Finding("slow-shutdown", message, "problem", lines * cured)
    freeing = ", or a large copy of the dataset being freed" * (settings.multiprocessing_context != "fork")
    message += "It was still running by then. That is usually a thread or child process that the dataset"
    return Finding("slow-shutdown", f"{message} started, which should be a daemon{freeing}.", "problem")
