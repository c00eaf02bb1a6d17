"""Checks that a training script can be tuned with `run`, and trains correctly with `exec` and `apply`."""

from loadertune.results import Result
from loadertune.script.files import protection
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.outcomes import Check, Outcome, passed_if, skipped
from loadertune.selfcheck.tunings import summary_with_device
from loadertune.target import Script

_MODULE = "cases.train"
_RESULT = "script.json"
_MANY_EPOCHS = "100"  # With this many epochs, workers are worth starting even where that is slow.


class ScriptChecks:
    """The self-check's checks on cases/train.py.

    The first tunes the script, and the others use its result.
    """

    def __init__(self, folder: Folder) -> None:
        """Creates the empty SQLite file that the script writes to, to test whether tuning protects files."""
        self._folder = folder
        self._result: Result | None = None
        # An empty file is a valid SQLite database, which the script fills as it starts.
        self._existing_log = folder.path / "log.sqlite"
        self._existing_log.touch()
        script = Script(str(folder.path / "cases" / "train.py"))
        self._can_deny_writes = protection.has_a_fence(script)

    def checks(self) -> list[Check]:
        """Returns the checks in the order in which they must run."""
        return [
            Check("A slow script gets workers", self._check_run),
            Check("Its older file is untouched", self._check_existing_file),
            Check("exec trains with them", self._check_exec),
            Check("apply trains with them", self._check_apply),
        ]

    def _check_run(self) -> Outcome:
        """Tunes the slow script with `loadertune run`, and passes if the answer has workers."""
        options = ["--epochs", _MANY_EPOCHS]
        if not self._can_deny_writes:
            options.append("--no-isolation")  # The script is our own, and writes only in its folder.
        result = self._folder.tune("run", *options, "-m", _MODULE, saved_as=_RESULT)
        self._result = result
        seen = summary_with_device(result)
        return passed_if(result.recommendation.settings.num_workers > 0, seen)

    def _check_existing_file(self) -> Outcome:
        """Passes if tuning kept the script's write from reaching a SQLite file that existed before."""
        if not self._can_deny_writes:
            return skipped("this system has no way to deny a script's writes")
        if self._result is None:
            return skipped("the script was not tuned")
        if self._existing_log.read_bytes():
            return Outcome("FAILED", "native code wrote to it")
        return Outcome("passed", "a write from native code did not reach it")

    def _check_exec(self) -> Outcome:
        """Trains with `loadertune exec`, and passes if the script gets the tuned workers and right data."""
        if self._result is None:
            return skipped("the script was not tuned")
        training = self._folder.loadertune("exec", _RESULT, "-m", _MODULE)
        return _judge_training(training.stdout, self._result)

    def _check_apply(self) -> Outcome:
        """Edits the script with `apply`, and passes if it then gets the tuned workers and the right data."""
        if self._result is None:
            return skipped("the script was not tuned")
        self._folder.loadertune("apply", _RESULT, "--write")
        training = self._folder.python("-m", _MODULE)
        return _judge_training(training.stdout, self._result)


def _judge_training(printed: str, result: Result) -> Outcome:
    """Passes if the training script had the right data and the recommended number of workers.

    `printed` is the script's output, such as "4 True".
    """
    workers, _, is_data_right = printed.strip().partition(" ")
    if is_data_right != "True":
        return Outcome("FAILED", "it trained with other data")
    if workers != str(result.recommendation.settings.num_workers):
        return Outcome("FAILED", "it trained with another count of workers")
    return Outcome("passed", "the promised workers, and the same data")
