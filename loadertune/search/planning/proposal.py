"""What the planner says about a setting: that it is worth a trial, or that it is not. Both give a reason."""

from dataclasses import dataclass

from loadertune.results import Estimate, Settings
from loadertune.units import format_seconds


@dataclass(frozen=True)
class Proposal:
    """Settings that are worth a trial, with the reason that `--debug` shows."""

    settings: Settings
    reason: str
    # This is set if the answer is unsettled without the trial, so that `--budget auto` extends for it.
    # It continues the sentence "Extending the budget to 90 s, to".
    needed_to: str | None = None


@dataclass(frozen=True)
class Skip:
    """Settings that are not worth a trial, with the reason that `--debug` shows."""

    settings: Settings
    reason: str


Step = Proposal | Skip


def compared(estimate: Estimate, best: Estimate) -> str:
    """Returns a clause for the debug log that compares a predicted run with the best one."""
    ours = format_seconds(estimate.projected_seconds)
    theirs = format_seconds(best.projected_seconds)
    return f"its run is predicted to take {ours}, against {theirs} with {best.settings}"
