"""Why a script is stopped."""

import re
from dataclasses import dataclass, replace

from loadertune.protocol.found import FailedLoader
from loadertune.protocol.messages import UserError


@dataclass(frozen=True)
class Stop:
    """Every stop has a reason, but whether the user gets an error depends on the phase that it comes in."""

    reason: str  # This ends the sentence "Stopped the script, because ...".
    error: UserError  # The user gets this if we have not yet seen enough of the script.
    is_a_crash: bool = False  # The script raised an exception.
    is_planned: bool = False  # A phase was done with the script.
    has_finished: bool = False  # The script has come to its end.

    def blaming(self, loader: FailedLoader | None) -> "Stop":
        """Returns the same stop, with the loader that caused it if one did."""
        return replace(self, error=replace(self.error, failed_loader=loader))

    @classmethod
    def planned(cls, reason: str) -> "Stop":
        return cls(reason, UserError(reason), is_planned=True)

    @classmethod
    def refusal(cls, script_name: str, what: str, see_output: bool = False) -> "Stop":
        """`what` follows the script's name in a sentence, and further sentences may give advice."""
        first_sentence = re.split(r"\.\s", what, maxsplit=1)[0].rstrip(".")
        return cls(f"it {first_sentence}", UserError(f"{script_name} {what}", see_output))

    @classmethod
    def crash(cls, script_name: str, traceback: str) -> "Stop":
        last_line = traceback.rpartition("\n")[2]
        return cls(
            f"it raised {last_line}", UserError(f"{script_name} failed:\n{traceback}"), is_a_crash=True
        )
