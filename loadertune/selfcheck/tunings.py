"""Tunes small datasets whose right answers are known, and checks that loadertune finds those answers."""

import importlib.util

from loadertune.findings.data import DUPLICATED_SAMPLES, REPEATED_RANDOMNESS
from loadertune.results import FindingKind, Result
from loadertune.selfcheck.folder import Folder
from loadertune.selfcheck.outcomes import Check, Outcome, passed_if, skipped
from loadertune.units import format_bytes, format_seconds

_PROBLEM_FOUND = 3  # This is the exit status of `loadertune check`.
_MANY_EPOCHS = "50"  # With this many epochs, workers are worth starting even where that is slow.


class TuningChecks:
    """The self-check's checks on single datasets. It keeps the results that later checks need."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        # This is the result of the first check, which tunes a dataset of five integers.
        self.five_integers: Result | None = None
        # These tunings ran with --wrap or --cache, so they know which extra code suits their datasets. Each
        # key names a dataset in selfcheck/cases/, as "samples:Mixed" does.
        self.with_wrappers: dict[str, Result] = {}

    def checks(self) -> list[Check]:
        """Returns the checks in the order in which they must run."""
        return [
            Check("Five integers need no workers", self._check_five_integers),
            Check("An unsplit stream is caught", lambda: self._check_finding("Unsplit", DUPLICATED_SAMPLES)),
            Check(
                "A copied generator is caught",
                lambda: self._check_finding("OwnGenerator", REPEATED_RANDOMNESS),
            ),
            Check("check fails on the unsplit stream", self._check_the_check_command),
            Check("Batches of mixed types are timed", self._check_mixed_types),
            Check("Workers' memory is measured", self._check_worker_memory),
            Check("pin_memory is measured", self._check_pinning),
            Check("CUDA is not used after a fork", self._check_cuda_in_workers),
            Check("A table is tuned with --wrap", self._check_wrap),
            Check("JPEG files are tuned with --cache", self._check_cache),
            Check("handoff times the hand-over", self._check_handoff),
        ]

    def _tune(self, target: str, *options: str) -> Result:
        """Runs `loadertune tune` with these options on one of the self-check's own example datasets.

        `target` has the form module:name, for a module in selfcheck/cases/. So "samples:Mixed" is the class
        Mixed in cases/samples.py.
        """
        return self._folder.tune("tune", f"cases.{target}", *options)

    def _check_five_integers(self) -> Outcome:
        """Tunes a dataset of five integers, and passes if the answer is to use no workers.

        No worker can repay its start on so little data. The result is kept, since later checks read the
        machine's devices and memory figures from it.
        """
        result = self._tune("samples:five_integers", "--epochs", "1")
        self.five_integers = result
        return passed_if(result.recommendation.settings.num_workers == 0, summary_of(result))

    def _check_finding(self, name: str, kind: FindingKind) -> Outcome:
        """Tunes a deliberately faulty dataset, and passes if its fault is reported and the answer avoids it.

        `name` is the dataset's class in cases/samples.py, and `kind` is the problem that must be found.
        """
        result = self._tune(f"samples:{name}", "--epochs", _MANY_EPOCHS)
        found = kind.first_in(result.findings)
        is_avoided = found is not None and not found.rules_out(result.recommendation.settings)
        return passed_if(is_avoided, summary_of(result))

    def _check_the_check_command(self) -> Outcome:
        """Passes if `loadertune check` fails on a stream of which each worker yields every sample."""
        arguments = ["check", "cases.samples:Unsplit", "--workers", "2"]
        report = self._folder.loadertune(*arguments, expected_status=_PROBLEM_FOUND).stdout
        return passed_if(DUPLICATED_SAMPLES.code in report, f"exit status {_PROBLEM_FOUND}")

    def _check_mixed_types(self) -> Outcome:
        """Tunes slow samples of mixed types, and passes if the answer has new settings and verified data.

        The result is kept in `with_wrappers`, for the later checks that try each kind of extra code on it.
        """
        result = self._tune("samples:Mixed", "--epochs", _MANY_EPOCHS, "--cache", "64MB")
        self.with_wrappers["samples:Mixed"] = result
        is_faster = result.recommendation.settings != result.baseline.settings
        seen = summary_with_device(result)
        return passed_if(is_faster and result.data_check == "passed", seen)

    def _check_worker_memory(self) -> Outcome:
        """Passes if a loader was estimated to take more memory with workers than without.

        It uses the result of the first check (`five_integers`). That tuned a loader of five integers with
        three workers, for which the answer is no workers.
        """
        result = self.five_integers
        if result is None:
            return skipped("the five integers were not tuned")
        with_workers = result.estimate_of(result.baseline.settings)
        without = result.estimate_of(result.recommendation.settings)
        if with_workers is None or without is None:
            return Outcome("FAILED", "the result lacks an estimate")
        extra_bytes = (with_workers.memory_bytes or 0) - (without.memory_bytes or 0)
        extra = format_bytes(max(0, extra_bytes))
        seen = f"3 workers add {extra}, by {result.machine.memory_metric}"
        return passed_if(extra_bytes > 0, seen)

    def _can_pin(self) -> bool:
        """Returns True if this machine has a device for which memory can be pinned.

        That is read from the result of the self-check's first tuning, whose dataset is five integers.
        """
        return self.five_integers is not None and self.five_integers.machine.accelerator is not None

    def _has_cuda(self) -> bool:
        """Returns True if the self-check's first tuning, on five integers, found a CUDA device."""
        if self.five_integers is None:
            return False
        device = self.five_integers.machine.device or ""
        return device.startswith("cuda")

    def _check_pinning(self) -> Outcome:
        """Tunes a loader with `pin_memory`, and passes if some trials pinned and none of those failed."""
        if not self._can_pin():
            return skipped("no device here can pin")
        result = self._tune("samples:pinned", "--epochs", _MANY_EPOCHS)
        pinned_trials = [trial for trial in result.trials if trial.settings.pin_memory]
        pinning_worked = bool(pinned_trials) and all(trial.ok for trial in pinned_trials)
        return passed_if(pinning_worked, summary_of(result))

    def _check_cuda_in_workers(self) -> Outcome:
        """Tunes a dataset that uses CUDA, and passes if the answer does not fork its workers."""
        if not self._has_cuda():
            return skipped("there is no CUDA device")
        result = self._tune("samples:OnCuda", "--epochs", _MANY_EPOCHS)
        settings = result.recommendation.settings
        return passed_if(settings.multiprocessing_context != "fork", summary_of(result))

    def _check_wrap(self) -> Outcome:
        """Tunes a table in memory with `--wrap`, and passes if the answer's data check passed.

        `--wrap` lets the tuning try wrappers around the dataset. The result is kept for the later checks,
        which try each kind of extra code on it.
        """
        result = self._tune("samples:Rows", "--wrap")
        self.with_wrappers["samples:Rows"] = result
        return passed_if(result.data_check == "passed", summary_of(result))

    def _check_cache(self) -> Outcome:
        """Writes JPEG files, tunes their dataset with `--cache`, and passes if its data was verified.

        The result is kept in `with_wrappers`, for the later checks that try each kind of extra code on it.
        """
        if importlib.util.find_spec("torchvision") is None:
            return skipped("torchvision is not installed")
        self._folder.python("-m", "cases.photos")
        result = self._tune("photos:Photos", "--cache", "256MB")
        self.with_wrappers["photos:Photos"] = result
        return passed_if(result.data_check == "passed", summary_of(result))

    def _check_handoff(self) -> Outcome:
        """Passes if `loadertune handoff` runs to its end. Any failure of the command raises Failed."""
        self._folder.loadertune("handoff", "cases.samples:Mixed")
        return Outcome("passed", "exit status 0")


def summary_of(result: Result) -> str:
    """Returns one line with a tuning's answer, its duration and the codes of its findings.

    The findings' messages are left out, because they could hold a path of the user's.
    """
    codes = sorted({finding.code for finding in result.findings})
    parts = [str(result.recommendation.settings), f"tuned in {format_seconds(result.tuning_seconds)}"]
    if codes:
        parts.append(", ".join(codes))
    return "; ".join(parts)


def summary_with_device(result: Result) -> str:
    """Returns one line with the device that a tuning used, followed by the tuning's summary."""
    device = result.machine.device or "the CPU"
    return f"on {device}; {summary_of(result)}"
