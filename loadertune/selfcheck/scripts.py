"""The self-check's training script goes through `run`, and then trains through `exec` and `apply`."""

from loadertune.results import Result
from loadertune.script.files import protection
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.outcomes import Check, Outcome, passed_if, skipped
from loadertune.selfcheck.tunings import summary_of
from loadertune.target import Script

_MODULE = "cases.train"
_RESULT = "script.json"
_MANY_EPOCHS = "100"  # These are enough to repay a slow spawn.


class Scripts:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._result: Result | None = None
        # An empty file is a valid SQLite database, which the script fills as it starts.
        self._older_log = folder.path / "log.sqlite"
        self._older_log.touch()
        self._has_a_fence = protection.has_a_fence(Script(str(folder.path / "cases" / "train.py")))

    def checks(self) -> list[Check]:
        return [
            Check("A slow script gets workers", self._run),
            Check("Its older file is untouched", self._older_file),
            Check("exec trains with them", self._exec),
            Check("apply trains with them", self._apply),
        ]

    def _run(self) -> Outcome:
        options = ["--epochs", _MANY_EPOCHS]
        if not self._has_a_fence:
            options.append("--no-isolation")  # The script is our own, and writes only in its folder.
        result = self._folder.tune("run", *options, "-m", _MODULE, saved_as=_RESULT)
        self._result = result
        seen = f"on {result.machine.device or 'the CPU'}; {summary_of(result)}"
        return passed_if(result.recommendation.settings.num_workers > 0, seen)

    def _older_file(self) -> Outcome:
        if not self._has_a_fence:
            return skipped("this system has no way to deny a script's writes")
        if self._result is None:
            return skipped("the script was not tuned")
        if self._older_log.read_bytes():
            return Outcome("FAILED", "native code wrote to it")
        return Outcome("passed", "a write from native code did not reach it")

    def _exec(self) -> Outcome:
        if self._result is None:
            return skipped("the script was not tuned")
        training = self._folder.loadertune("exec", _RESULT, "-m", _MODULE)
        return _judge_training(training.stdout, self._result)

    def _apply(self) -> Outcome:
        if self._result is None:
            return skipped("the script was not tuned")
        self._folder.loadertune("apply", _RESULT, "--write")
        training = self._folder.python("-m", _MODULE)
        return _judge_training(training.stdout, self._result)


def _judge_training(printed: str, result: Result) -> Outcome:
    workers, _, is_data_right = printed.strip().partition(" ")
    if is_data_right != "True":
        return Outcome("FAILED", "it trained with other data")
    if workers != str(result.recommendation.settings.num_workers):
        return Outcome("FAILED", "it trained with another count of workers")
    return Outcome("passed", "the promised workers, and the same data")
