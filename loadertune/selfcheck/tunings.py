"""The self-check's tunings of a TARGET. Later checks use their results."""

import importlib.util

from loadertune.findings.data import DUPLICATED_SAMPLES, REPEATED_RANDOMNESS
from loadertune.results import FindingKind, Result
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.outcomes import Check, Outcome, passed_if, skipped
from loadertune.units import format_bytes, format_seconds

_PROBLEM_FOUND = 3  # This is the exit status of `loadertune check`.
_MANY_EPOCHS = "50"  # These are enough to repay a slow spawn.


class Tunings:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.five_integers: Result | None = None
        # These tunings allowed wrappers. Each key is a target within the package of cases.
        self.with_wrappers: dict[str, Result] = {}

    def checks(self) -> list[Check]:
        return [
            Check("Five integers need no workers", self._five_integers),
            Check("An unsplit stream is caught", lambda: self._finds("Unsplit", DUPLICATED_SAMPLES)),
            Check("A copied generator is caught", lambda: self._finds("OwnGenerator", REPEATED_RANDOMNESS)),
            Check("check fails on the unsplit stream", self._check_fails),
            Check("Batches of mixed types are timed", self._mixed_types),
            Check("Workers' memory is measured", self._memory),
            Check("pin_memory is measured", self._pinning),
            Check("CUDA is not used after a fork", self._cuda_in_workers),
            Check("A table is tuned with --wrap", self._table),
            Check("JPEG files are tuned with --cache", self._photos),
            Check("handoff times the hand-over", self._handoff),
        ]

    def _tune(self, target: str, *options: str) -> Result:
        return self._folder.tune("tune", f"cases.{target}", *options)

    def _five_integers(self) -> Outcome:
        result = self._tune("samples:five_integers", "--epochs", "1")
        self.five_integers = result
        return passed_if(result.recommendation.settings.num_workers == 0, summary_of(result))

    def _finds(self, name: str, kind: FindingKind) -> Outcome:
        result = self._tune(f"samples:{name}", "--epochs", _MANY_EPOCHS)
        found = kind.first_in(result.findings)
        is_avoided = found is not None and not found.rules_out(result.recommendation.settings)
        return passed_if(is_avoided, summary_of(result))

    def _check_fails(self) -> Outcome:
        arguments = ["check", "cases.samples:Unsplit", "--workers", "2"]
        report = self._folder.loadertune(*arguments, expected_status=_PROBLEM_FOUND).stdout
        return passed_if(DUPLICATED_SAMPLES.code in report, f"exit status {_PROBLEM_FOUND}")

    def _mixed_types(self) -> Outcome:
        result = self._tune("samples:Mixed", "--epochs", _MANY_EPOCHS, "--cache", "64MB")
        self.with_wrappers["samples:Mixed"] = result
        is_faster = result.recommendation.settings != result.baseline.settings
        seen = f"on {result.machine.device or 'the CPU'}; {summary_of(result)}"
        return passed_if(is_faster and result.data_check == "passed", seen)

    def _memory(self) -> Outcome:
        result = self.five_integers
        if result is None:
            return skipped("the five integers were not tuned")
        with_workers = result.estimate_of(result.baseline.settings)
        without = result.estimate_of(result.recommendation.settings)
        if with_workers is None or without is None:
            return Outcome("FAILED", "the result lacks an estimate")
        extra_bytes = (with_workers.memory_bytes or 0) - (without.memory_bytes or 0)
        seen = f"3 workers add {format_bytes(max(0, extra_bytes))}, by {result.machine.memory_metric}"
        return passed_if(extra_bytes > 0, seen)

    def _can_pin(self) -> bool:
        return self.five_integers is not None and self.five_integers.machine.accelerator is not None

    def _pinning(self) -> Outcome:
        if not self._can_pin():
            return skipped("no device here can pin")
        result = self._tune("samples:pinned", "--epochs", _MANY_EPOCHS)
        pinned = [trial for trial in result.trials if trial.settings.pin_memory]
        return passed_if(bool(pinned) and all(trial.ok for trial in pinned), summary_of(result))

    def _cuda_in_workers(self) -> Outcome:
        if self.five_integers is None or not (self.five_integers.machine.device or "").startswith("cuda"):
            return skipped("there is no CUDA device")
        result = self._tune("samples:OnCuda", "--epochs", _MANY_EPOCHS)
        settings = result.recommendation.settings
        return passed_if(settings.multiprocessing_context != "fork", summary_of(result))

    def _table(self) -> Outcome:
        result = self._tune("samples:Rows", "--wrap")
        self.with_wrappers["samples:Rows"] = result
        return passed_if(result.data_check == "passed", summary_of(result))

    def _photos(self) -> Outcome:
        if importlib.util.find_spec("torchvision") is None:
            return skipped("torchvision is not installed")
        self._folder.python("-m", "cases.photos")
        result = self._tune("photos:Photos", "--cache", "256MB")
        self.with_wrappers["photos:Photos"] = result
        return passed_if(result.data_check == "passed", summary_of(result))

    def _handoff(self) -> Outcome:
        self._folder.loadertune("handoff", "cases.samples:Mixed")
        return Outcome("passed", "exit status 0")


def summary_of(result: Result) -> str:
    """Returns the answer and the codes of the findings. Their messages could hold a path."""
    codes = sorted({finding.code for finding in result.findings})
    parts = [str(result.recommendation.settings), f"tuned in {format_seconds(result.tuning_seconds)}"]
    if codes:
        parts.append(", ".join(codes))
    return "; ".join(parts)
