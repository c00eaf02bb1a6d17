"""The wording and the fix for each way in which workers can change the data."""

from dataclasses import replace

from loadertune.model.finding import NO_WORKERS, Ban, Finding
from loadertune.model.reading import Reading
from loadertune.model.settings import PICKLING, Context, Settings
from loadertune.model.units import listed
from loadertune.model.workload import Workload

_SHARDING = """\
info = torch.utils.data.get_worker_info()  # in __iter__
first, stride = (info.id, info.num_workers) if info else (0, 1)
for item in items[first::stride]:  # shuffle alike in every worker"""
_RESEEDING = {
    "Generator": " = numpy.random.default_rng(info.seed)",
    "RandomState": ".seed(info.seed % 2**32)",
    "Random": ".seed(info.seed)",
    "torch": ".manual_seed(info.seed)",
}


def alike(settings: Settings) -> tuple[Context, ...]:
    """Spawn and forkserver both import and unpickle afresh, so their workers see the same dataset."""
    return ("fork",) if settings.multiprocessing_context == "fork" else PICKLING


def names(paths: list[str]) -> str:
    return listed([f"`{path}`" for path in paths], most=3)


def _problem(code: str, message: str, fix: str, *bans: Ban) -> Finding:
    return Finding(code, message, "problem", fix, bans)


def duplicated_samples(seen: str) -> Finding:
    message = f"{seen} `__iter__` does not give each worker a share of its own by `get_worker_info()`."
    return _problem("duplicated-samples", message, _SHARDING, Ban(min_workers=2))


def epoch_length_changes(seen: str, workload: Workload) -> Finding:
    message = f"{seen} The length that `__iter__` stops at applies to each worker, not to all together."
    fix = (
        "info = torch.utils.data.get_worker_info()  # in __iter__\nshare = length // (info.num_workers if"
        " info else 1)"
    )
    sized_for = workload.baseline.num_workers
    if sized_for < 2:
        return _problem("epoch-length-changes", message, fix, Ban(min_workers=2))
    message += f" Your epoch is sized for {sized_for} workers, so that count stays."
    return _problem("epoch-length-changes", message, fix, Ban(min_workers=0, unless_workers=sized_for))


def second_epoch_differs() -> Finding:
    message = (
        "Persistent workers give other samples in their second epoch than in their first. "
        "`__iter__` probably stores the worker's share on the dataset, and then splits that again."
    )
    return _problem(
        "samples-differ",
        message,
        "files = self.files[first::stride]  # a local, not self.files",
        Ban(persistent=True),
    )


def lost_samples(seen: str, workers: int) -> Finding:
    message = f"{seen} `__iter__` does not split the stream exactly between that many workers."
    return _problem(
        "epoch-length-changes", message, _SHARDING, Ban(workers, workers if workers > 2 else None)
    )


def shared_handle(reading: Reading) -> Finding:
    handle = reading.moved_handles[0]
    message = (
        f"Forked workers share one position in {names(reading.moved_handles)}, which was opened before they "
        "started, so they can read each other's records. Open it in each process."
    )
    name = handle.rpartition(".")[2] if handle.rpartition(".")[2].isidentifier() else "file"
    fix = (
        f"if self.pid != os.getpid():  # before each read; None at first\n    self.pid, self.{name} ="
        " os.getpid(), open(...)"
    )
    return _problem("shared-handle", message, fix, Ban(min_workers=2, contexts=("fork",)))


def repeated_randomness(
    fields: list[str], generator: tuple[str, str] | None, across: str, ban: Ban
) -> Finding:
    cause = (
        f"Each worker starts from a copy of `{generator[0]}`."
        if generator
        else (
            "Each worker starts from the same state: a generator of your own, or a fixed seed in"
            " `worker_init_fn`."
        )
    )
    path, kind = generator or ("rng", "Generator")
    owner = "" if path.startswith("collate_fn") else "info.dataset" + ("" if path.startswith("[") else ".")
    fix = (
        "def reseed(worker_id):  # pass as worker_init_fn\n    info = torch.utils.data.get_worker_info()\n  "
        f"  {owner}{path}{_RESEEDING[kind]}"
    )
    return _problem(
        "repeated-randomness", f"The random values in {names(fields)} repeat {across}. {cause}", fix, ban
    )


def stale_epoch(reading: Reading) -> Finding:
    method = f"{reading.sets_epoch[0]}.set_epoch".lstrip(".")
    message = (
        f"Persistent workers stay in the first epoch: `{method}` changes only the training process's copy."
    )
    fix = (
        "self.epoch = torch.tensor(0).share_memory_()  # in __init__\nself.epoch.fill_(epoch)  # in set_epoch"
    )
    return _problem("stale-epoch", message, fix, Ban(persistent=True))


def repeated_epoch(counters: list[str]) -> Finding:
    state = names(counters) if counters else "its state"
    message = (
        f"Workers that restart repeat the first epoch: `__iter__` advances {state} in a copy that ends with"
        " the worker."
    )
    fix = "def set_epoch(self, epoch):  # call it each epoch; no counting in __iter__\n    self.epoch = epoch"
    return _problem("repeated-epoch", message, fix, Ban(persistent=False))


def samples_differ(
    settings: Settings, fields: list[str], min_workers: int = 1, later_epoch: bool = False
) -> Finding:
    ban = Ban(min_workers, contexts=alike(settings), persistent=True if later_epoch else None)
    seen = f"{names(fields)} differed from in-process loading"
    if min_workers > 1:
        message = (
            f"With several workers, {seen}. They may share a connection, or depend on `get_worker_info()`."
        )
        fix = ""
    elif later_epoch:
        message, fix = f"In persistent workers' second epoch, {seen}. They keep state from the first.", ""
    elif ban.contexts == PICKLING:
        message = (
            f"Under spawn and forkserver, {seen}. Those workers import your modules afresh and unpickle the "
            "dataset, so a global set at run time is lost. Keep the value on the dataset."
        )
        fix = "self.setting = SETTING  # in __init__, and read self.setting from then on"
    else:
        message, fix = (
            f"In forked workers, {seen}. Look at `worker_init_fn` and at uses of `get_worker_info()`.",
            "",
        )
    return _problem("samples-differ", message, fix, ban)


def garbled(reading: Reading) -> Finding:
    message = (
        f"{names(reading.garbled)} changed between leaving a worker and being used. "
        "The dataset or `collate_fn` probably writes every batch into one buffer."
    )
    return _problem("samples-differ", message, "return buffer.clone()", Ban())


def needs_its_worker_init(fields: list[str]) -> Finding:
    message = f"Your `worker_init_fn` changes {names(fields)}, and it does not run without workers."
    return _problem("samples-differ", message, "", NO_WORKERS)


def blamed_on_remedies(finding: Finding, settings: Settings) -> Finding:
    message = f"With {' and '.join(settings.remedies)}, the data was not the same, so that is not offered."
    return replace(finding, message=message, level="note", fix="", bans=(Ban(remedies=settings.remedies),))
