"""A script's first run finds the training loader and times the step. Later ones stop at that loader."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

import psutil
import torch

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.step import SimulatedStep
from loadertune.frameworks.base import Unwrapped
from loadertune.model.target import Script, TrainingLoader
from loadertune.model.workload import Destination, TrainingStep
from loadertune.results import PICKLING, Ban, Finding
from loadertune.script import source, steps
from loadertune.script.intercept import Interception, start_method_of
from loadertune.script.loaders import SeenLoader
from loadertune.system.processes import ignore_if_gone

_LONGEST_PAUSE = 2.0
_MOST_UPDATES_A_BATCH = 32  # past this, the script trains on batches that it has stored


class FirstRun(Interception):
    def __init__(self, script: Script, channel: Channel) -> None:
        super().__init__(script, channel)
        self._training: SeenLoader | None = None
        self._stop_at = 0, 0
        self._why = ""
        self._findings: list[Finding] = []
        self._open: dict[int, tuple[float, float, int]] = {}  # by loader: the clocks as its last batch came
        self._loading = self._loading_cpu = 0.0  # taken off those clocks
        self._updates: list[int | None] = []  # each optimizer that stepped, and None for each backward pass
        self._updates_at_last_batch = 0
        self._fetches = 0  # of the training loader's current pass
        self._paused: list[psutil.Process] = []
        self._paused_until = 0.0

    def _choose(self, used: SeenLoader, reached: SeenLoader, why: str) -> None:
        self._training, self._stop_at, self._why = used, (reached.number, reached.iterations), why
        self._findings = list(filter(None, (self._against_spawning(used), _against_persisting(used))))
        if not self.script.measures_step or used is not reached:
            self.ending()

    def _named(self) -> SeenLoader | None:
        option = self.script.loader
        return next((s for s in reversed(self.loaders.all) if option and s.is_named_by(option)), None)

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        self._close_gap(used)
        if used is self._training and self._fetches > 1:
            self.ending()  # the script broke its epoch off
        if used is self._training:
            self._fetches = 0
        named = self._named()
        if named and not self._training and (named is used or not self.script.measures_step):
            self._choose(named, used, "as --loader asks")

    def learning(self, optimizer: object | None) -> None:
        if self.live and not self._training:
            if not self.script.loader:
                self._choose(self.live, self.live, "which was live as the model learned")
            elif named := self._named():
                self._choose(named, self.live, "as --loader asks")
            else:
                self.refuse(f"began to train with no --loader {self.script.loader}.{self.choices()}")
        self._updates.append(None if optimizer is None else id(optimizer))
        if self._training and len(self._updates) - self._updates_at_last_batch > _MOST_UPDATES_A_BATCH:
            self._open.clear()
            self.ending()

    def saving(self) -> None:
        if self._training and self._training.gaps:  # a real run might resume from it
            self.ending()

    def fetching(self, used: SeenLoader, iterator: Any, fetch: Callable[[], Any]) -> Any:
        if not self.script.measures_step and self._is_best_guess(used):
            if self.script.loader:
                self.refuse(f"began to train with no --loader {self.script.loader}.{self.choices()}")
            self._choose(used, used, "a guess, since no step was run")
        self._close_gap(used)
        if used is self._training and steps.is_enough(used.gaps):
            self.ending()
        self._resume()
        began, cpu_began = time.perf_counter(), time.process_time()
        try:
            batch = fetch()
        except StopIteration:
            if used is self._training and used.gaps:
                self.ending()  # what follows an epoch is validation and checkpoints
            raise
        if used is self._training:
            self._fetches, self._updates_at_last_batch = self._fetches + 1, len(self._updates)
            if self._fetches > 1:  # next(iter(loader)) would wait for its paused workers to exit
                self._pause(iterator, used)
        self._loading += time.perf_counter() - began
        self._loading_cpu += time.process_time() - cpu_began
        self._open[used.number] = self._clocks()
        return batch

    def _is_best_guess(self, used: SeenLoader) -> bool:
        likely = [seen for seen in self.loaders.all if seen.looks_like_training()]
        return torch.is_grad_enabled() and (not likely or any(seen is used for seen in likely))

    def _clocks(self) -> tuple[float, float, int]:
        cpu_seconds = time.process_time() - self._loading_cpu
        return time.perf_counter() - self._loading, cpu_seconds, len(self._updates)

    def _close_gap(self, used: SeenLoader) -> None:
        if (opened := self._open.pop(used.number, None)) and used is self._training:
            cpu_seconds = self._clocks()[1]
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()  # or the step would hide in the wait for the next batch
            seconds, stepped = self._clocks()[0], frozenset(filter(None, self._updates[opened[2] :]))
            used.gaps.append(steps.Gap(max(0, seconds - opened[0]), max(0, cpu_seconds - opened[1]), stepped))

    def _pause(self, iterator: Any, used: SeenLoader) -> None:
        """So that the step is timed with the cores to itself. Trials then show what workers take from it."""
        longest = max((gap.seconds for gap in used.gaps), default=0.0)
        self._paused_until = time.monotonic() + max(_LONGEST_PAUSE, 2 * longest)
        for pid in internals.worker_pids(iterator):
            with ignore_if_gone:
                self._paused.append(psutil.Process(pid))
                self._paused[-1].suspend()

    def _resume(self) -> None:
        paused, self._paused = self._paused, []
        for worker in paused:
            with ignore_if_gone:
                worker.resume()

    def tick(self) -> None:
        if time.monotonic() > self._paused_until:  # the script may be waiting for one of them
            self._resume()

    def ending(self) -> None:
        if not (training := self._training):
            return
        if not training.gaps:
            self._close_gap(training)
        findings = list(self._findings)
        if len(self.loaders.all) > 1 or not self.script.measures_step:
            message = (
                f"Loaders seen: {self.seen()}. Tuned {training.number}, {self._why}; --loader picks another."
            )
            findings.append(Finding("loaders-seen", message))
        seconds, cores, batches = steps.step_of(training.gaps)
        step = TrainingStep(seconds, cores, batches, SimulatedStep.products_for(seconds, cores))
        self.reply(TrainingLoader(training.number, self._stop_at, step, tuple(findings)))

    def _against_spawning(self, used: SeenLoader) -> Finding | None:
        loader, rewritten = used.loader(), self.file_guard.rewritten_at_top_level()
        if source.runs_again_in_workers():
            harm = "train it all over again"
        elif loader and loader.num_workers and start_method_of(loader) != "fork":
            return None  # the script lives with whatever its top level does
        elif rewritten:
            harm = f"write {source.shortened(rewritten, self.folder)} anew"
        elif self.exit_handler:
            harm = f"run `{self.exit_handler}` as it exits"
        else:
            return None
        message = (
            "Spawn and forkserver, the defaults on macOS and Windows, were not tried: each worker would"
            f" import the script and {harm}."
        )
        fix = 'if __name__ == "__main__":  # put that under this guard'
        return Finding("no-main-guard", message, fix=fix, bans=(Ban(contexts=PICKLING),))


def _against_persisting(used: SeenLoader) -> Finding | None:
    loader = used.loader()
    if not used.built_each_epoch or (loader and loader.persistent_workers):
        return None
    message = (
        f"The loader at {used.site.place} is built anew each epoch, so its workers cannot persist. Build"
        " it before the loop to save their starts."
    )
    return Finding("loader-rebuilt", message, bans=(Ban(persistent=True),))


class LaterRun(Interception):
    def __init__(self, script: Script, channel: Channel, serve: Callable[[Unwrapped], None]) -> None:
        super().__init__(script, channel)
        assert script.training
        self._serve, self._training = serve, script.training

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        number, iteration = self._training.stop_at
        if used.number == number and used.iterations >= iteration:
            self._take(self.loaders.all[self._training.number - 1])

    def learning(self, optimizer: object | None) -> None:
        """This run took another path than the first, perhaps because of what that one wrote."""
        if self.live and not self.script.loader:
            self._take(self.live)
        if self.live:
            self.refuse(f"was stopped: it would train again before it reached --loader {self.script.loader}.")

    def refuse(self, what: str, see_output: bool = False, may_end: bool = True) -> NoReturn:
        again = "\nIts set-up ran well the first time. If that run's files are in its way, let it reuse them."
        super().refuse(what + again, see_output, may_end)

    def _take(self, used: SeenLoader) -> None:
        if (loader := used.loader()) is None:
            self.refuse(f"dropped its loader {used} before it trained. Choose another with --loader.")
        with self.leaving():
            self.unhook()
            self._serve(Unwrapped(loader, self._training.findings, Destination(used.site, used.framework)))
