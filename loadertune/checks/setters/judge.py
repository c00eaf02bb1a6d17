"""Rules out the workers that would miss a setter's call, or a step of the model that the dataset holds."""

from collections.abc import Iterator
from dataclasses import dataclass

from loadertune.checks.base import Check
from loadertune.findings.script import DATASET_CHANGES
from loadertune.protocol.probing import Probe
from loadertune.results import Ban, Finding


@dataclass(frozen=True)
class Changeable:
    """Something that samples depend on, and that a script is likely to change."""

    name: str
    place: str  # This is the setter's file and line, or those at which a model is used. It may be empty.
    setter: str | None  # This is None for a model, which changes at every step.
    has_workers: bool  # True if the user's own loader has workers.
    persists: bool  # True if the user's own loader has persistent workers.


class Setters(Check):
    """Detects a setter or a trainable model in the dataset, whose changes workers would not see."""

    kind = DATASET_CHANGES
    stands_in_for_the_script = True

    def make_probe(self) -> Probe:
        from loadertune.checks.setters.probe import SetterProbe

        return SetterProbe()

    def judge_hazard(self, hazard: Changeable) -> Iterator[Finding]:
        """Yields a finding for a method or a trainable model that would change samples unseen by workers.

        The user's own settings stay allowed.
        """
        at = f" at {hazard.place}" if hazard.place else ""
        if hazard.setter:
            cause = f"`{hazard.setter}`{at} changes `{hazard.name}`, which samples depend on."
            if_harmless = "If training never calls it, give --allow dataset-changes."
        else:
            cause = f"Samples depend{at} on `{hazard.name}`, a model that is ready to train."
            if_harmless = "If it is never trained, call `eval()` on it. If it is, call `share_memory()`."

        if hazard.setter is None and not hazard.has_workers:
            yield self.problem(f"{cause} Workers would go on with its first weights. {if_harmless}", Ban())
            return
        message = f"{cause} Persistent workers would keep the value that they started with."
        if hazard.persists:
            # The source alone is too little evidence to overrule the user.
            yield self.kind.finding(f"{message} Yours persist already, so check for that.", level="note")
        else:
            yield self.kind.finding(f"{message} {if_harmless}", bans=[Ban(persistent=True)], level="note")
