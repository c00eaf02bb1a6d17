"""What loadertune needs to know of a library that makes, wraps or subclasses a DataLoader.

A framework overrides only what differs from plain PyTorch, which is what the defaults describe. Its module
is also imported by the supervisor, so it imports neither torch nor the library. It recognises objects by
their attributes, and takes the library from `sys.modules` when it needs it.

The methods are grouped by the process that calls them, in the order of the calls:

1. The trial process finds the loader inside a TARGET with `owns`, `prepare` and `unwrap`. It describes the
   workload with `is_own_worker_init` and `describe`, and calls `rebuild` for each trial.
2. Inside the user's script, `loadertune run` calls `trains`, `run_length` and the methods after them, to
   learn how long the script trains and validates.
3. The supervisor calls `worker_init` as it writes an answer, and `migrate` as it opens a result file.
4. The user's real training, under `loadertune exec`, calls `adopt`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadertune.protocol.found import RunLength
from loadertune.remedies.code import Code
from loadertune.results import CallSite, Finding, FindingKind, Workload

# A copier takes a loader and some DataLoader arguments, and returns a copy of the loader that has them.
Copier = Callable[[Any, dict[str, Any]], Any]


@dataclass(frozen=True)
class Unwrapped:
    """What was found one layer inside a framework's object."""

    data: Any  # A dataset, or the innermost DataLoader.
    findings: tuple[Finding, ...] = ()
    site: CallSite | None = None  # The call in a script that built it.
    framework: str | None = None  # The name of the framework that made it.


class Framework:
    """Tells loadertune how one library makes and uses DataLoaders. The defaults describe plain PyTorch."""

    # Result files save this name.
    name = ""
    # A loader that is built by code of these top-level packages belongs to this framework.
    packages: tuple[str, ...] = ()
    # True if its object is neither a dataset nor a loader, so that `unwrap` runs the user's code.
    makes_loaders = False
    # True if the loaders that it builds are copies of the script's. The script's line then takes the answer.
    copies_loaders = False
    # True if the framework adds a DistributedSampler by itself.
    splits_between_ranks = False
    # The name of the call that takes the answer.
    call = "DataLoader"
    # If that call builds an object of settings and not the loader, its keywords are DataLoader's with this
    # in front.
    keyword_prefix = ""
    # Attributes of its objects that say something about the present step. `step_flag` works them out.
    step_flags: tuple[str, ...] = ()
    # The rows of the table of findings that only this framework makes.
    kinds: tuple[FindingKind, ...] = ()

    @property
    def has_settings_object(self) -> bool:
        """True if the user fills in an object of settings, from which the framework builds the loader."""
        return bool(self.keyword_prefix)

    # The trial process calls these.

    def owns(self, thing: Any) -> bool:
        """Returns True if this object is the framework's.

        It is asked about a TARGET and each layer inside it, and under `run` and `exec` about the script's
        objects. It must accept any object and run none of its code.
        """
        return False

    def prepare(self, thing: Any) -> None:
        """Does what must happen once on a machine, such as a download.

        It is called before `unwrap` if `makes_loaders` is set. One rank of a node goes before the others.
        """

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        """Returns the dataset or loader inside one of the framework's objects, which messages call `name`."""
        return Unwrapped(thing)

    def is_own_worker_init(self, function: object) -> bool:
        """Returns True if the framework gave the loader this worker_init_fn, and the user did not.

        Every framework is asked, once the loader has been found.
        """
        return False

    def describe(self, workload: Workload, has_mps: bool) -> Workload:
        """Returns the workload with the facts that the answer must respect.

        Every framework is asked, once the loader has been found. `workload.framework` names the one that
        made it. `has_mps` is True if the machine has Apple's GPU, or imitates a Mac.
        """
        return workload

    def rebuild(self, loader: Any, arguments: dict[str, Any], copy: Copier) -> Any:
        """Returns a copy of one of the framework's loaders, with other DataLoader arguments.

        It is called for each trial. `copy` sets the arguments as attributes, which keeps a subclass's own. A
        class that keeps its own iterator never gets here: see own_iterator.py.
        """
        return copy(loader, arguments)

    # The user's script calls these, in its first run under `loadertune run`.

    def trains(self, thing: Any) -> bool:
        """Returns True if this object, which was found on the script's stack, runs the training loop."""
        return False

    def run_length(self, loop: Any) -> RunLength:
        """Returns how long the script trains. `loop` is the framework's trainer, which has begun to train."""
        return RunLength()

    def validation_loaders(self, loop: Any) -> list[Any]:
        """Returns the loaders that `loop` will validate with, so that the script need not get that far."""
        return []

    def batches_in_a_validation(self, loop: Any, length: int | None) -> int | None:
        """Returns how many batches `loop` takes from a validation loader of this length, if not all."""
        return None

    def batches_in_this_pass(self, loop: Any, length: int | None) -> int | None:
        """Returns how many batches `loop` takes in the prediction, test or validation that is under way.

        `length` is that of the loader. None means that it takes all of them.
        """
        return None

    def step_flag(self, thing: Any, batches: int) -> bool:
        """Returns the value that an object's `step_flags` attributes would have after this many batches."""
        raise NotImplementedError

    def loads_on_one_rank(self, thing: Any) -> bool:
        """Returns True if this loader of the framework's reads on one rank, and sends to the others."""
        return False

    # The supervisor calls these.

    def migrate(self, saved_workload: dict[str, Any]) -> None:
        """Adds the framework's facts to a workload from an older result file, before it is validated."""

    def worker_init(self, workload: Workload) -> Code | None:
        """Returns code that does the work of the framework's own worker_init_fn.

        Every framework is asked whenever an answer brings a worker_init_fn to a loader that had none.
        """
        return None

    # The user's real training calls this, under `loadertune exec`.

    def adopt(self, thing: Any, loader: Any, keywords: dict[str, Any]) -> None:
        """Tells the framework's object that `exec` has given these keywords to the loader that it built."""
