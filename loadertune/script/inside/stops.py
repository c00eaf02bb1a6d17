"""Describes why a script is stopped."""

import re
from dataclasses import dataclass, replace

from loadertune.protocol.found import FailedLoader
from loadertune.protocol.messages import UserError


@dataclass(frozen=True)
class Stop:
    """The reason why a script is stopped, with the error that the user may get.

    Whether the user really gets that error depends on the phase in which the stop comes.
    """

    reason: str  # This ends the sentence "Stopped the script, because ...".
    error: UserError  # The user gets this if we have not yet seen enough of the script.
    is_a_crash: bool = False  # The script raised an exception.
    is_planned: bool = False  # A phase was done with the script.
    has_finished: bool = False  # The script has come to its end.

    def blaming(self, loader: FailedLoader | None) -> "Stop":
        """Return the same stop, with the loader that caused it if one did."""
        return replace(self, error=replace(self.error, failed_loader=loader))

    @classmethod
    def planned(cls, reason: str) -> "Stop":
        """Return the stop for a script that we have seen enough of. `reason` follows the word "because"."""
        return cls(reason, UserError(reason), is_planned=True)

    @classmethod
    def refusal(cls, script_name: str, what: str, see_output: bool = False) -> "Stop":
        """Return the stop for a script that did something which we cannot allow or follow.

        `what` follows the script's name in the message. Its first sentence is the reason, and others may give
        advice.
        """
        first_sentence = re.split(r"\.\s", what, maxsplit=1)[0].rstrip(".")
        return cls(f"it {first_sentence}", UserError(f"{script_name} {what}", see_output))

    @classmethod
    def crash(cls, script_name: str, traceback: str) -> "Stop":
        """Return the stop for a script that has raised an exception with this traceback."""
        last_line = traceback.rpartition("\n")[2]
        error = UserError(f"{script_name} failed:\n{traceback}")
        return cls(f"it raised {last_line}", error, is_a_crash=True)
