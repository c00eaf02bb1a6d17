"""What a framework tells us. The defaults are plain PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadertune.model.code import Code
from loadertune.model.found import RunLength
from loadertune.results import CallSite, Finding, Workload

Copier = Callable[[Any, dict[str, Any]], Any]


@dataclass(frozen=True)
class Unwrapped:
    data: Any  # a dataset, or the innermost DataLoader
    findings: tuple[Finding, ...] = ()
    site: CallSite | None = None  # The call in a script that built it.
    framework: str | None = None  # The name of the framework that made it.


class Framework:
    name = ""
    makes_loaders = False  # its object is neither a dataset nor a loader, and `unwrap` runs the user's code
    splits_between_ranks = False  # it adds a DistributedSampler by itself
    packages: tuple[str, ...] = ()  # a loader that their code builds in a script is this framework's
    copies_loaders = False  # such a loader is only a copy of the script's, whose line takes the answer
    forks_on_mps = False  # two or more workers, unless it is given a start method
    call, keyword_prefix = "DataLoader", ""  # where the answer goes

    def owns(self, thing: Any) -> bool:
        return False

    def prepare(self, thing: Any) -> None:
        """Downloads and the like. One rank of a node runs it before the others."""

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        return Unwrapped(thing)

    def rebuild(self, loader: Any, arguments: dict[str, Any], copy: Copier) -> Any:
        """With other DataLoader arguments. `copy` sets them as attributes, which keeps a subclass's own
        arguments. A class that keeps its own iterator never gets here: see own_iterator.py.
        """
        return copy(loader, arguments)

    def adopt(self, thing: Any, loader: Any, keywords: dict[str, Any]) -> None:
        """`exec` has just put these keywords into a loader that its object is building."""

    def describe(self, workload: Workload) -> Workload:
        """Adds what the answer must respect. Every framework is asked, in the trial process."""
        return workload

    def trains(self, thing: Any) -> bool:
        """Whether this object, found on a script's stack, is its trainer. The next two are then asked."""
        return False

    def run_length(self, trainer: Any) -> RunLength:
        return RunLength()

    def validation_loaders(self, trainer: Any) -> list[Any]:
        return []

    def is_own_worker_init(self, function: object) -> bool:
        return False

    def worker_init(self, workload: Workload) -> Code | None:
        """What its own worker_init_fn does, which a remedy's would displace."""
        return None
