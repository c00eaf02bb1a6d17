"""How far a running script has come with its training."""

import ast
from typing import Any, NamedTuple

import torch

from loadertune.script.inside import loops
from loadertune.script.inside.devices import devices_of
from loadertune.script.inside.loaders import SeenLoader


class _LastRead(NamedTuple):
    """How a loader was last read. The greater one is the likelier to be what the model trains on."""

    had_gradients: bool
    pass_goes_on: bool


def is_optimizer(learner: Any) -> bool:
    return hasattr(learner, "param_groups")


class Progress:
    def __init__(self) -> None:
        self.devices: set[str] = set()  # These hold the model. There are none before its first step.
        self.has_learned = False
        self.has_results = False  # True once it has a changed model or partial results, which must stay here.
        self.training_loop: loops.TrainingLoop | None = None
        self.is_past_the_last_epoch = False
        self._last_reads: dict[SeenLoader, _LastRead] = {}  # The loader that was read last comes last.
        self._learner_ids: set[int] = set()
        self._loops_around_the_optimizer: set[ast.AST] = set()

    @property
    def live_loader(self) -> SeenLoader | None:
        """The loader that gave the last batch, ignoring a validation pass in the middle of a step."""
        newest_first = reversed(self._last_reads)
        return max(newest_first, key=self._last_reads.__getitem__, default=None)

    def loops_in(self, stack: loops.Stack) -> list[loops.Loop]:
        """Leaves out the loops that also build the optimizer, which go over seeds or folds and not epochs."""
        return loops.loops_in(stack, but_not=self._loops_around_the_optimizer)

    def note_batch(self, used: SeenLoader) -> None:
        self._last_reads.pop(used, None)
        self._last_reads[used] = _LastRead(torch.is_grad_enabled(), pass_goes_on=True)

    def note_end_of_pass(self, used: SeenLoader) -> None:
        if used in self._last_reads:
            self._last_reads[used] = self._last_reads[used]._replace(pass_goes_on=False)

    def note_new_optimizer(self) -> None:
        if not self.training_loop:
            for loop in loops.loops_in(loops.current_stack()):
                self._loops_around_the_optimizer.add(loop.node)

    def note_learning(self, learner: Any) -> None:
        if not self.has_learned:
            self.devices.clear()  # Those of a pass before training were only a guess.
        self.has_learned = True
        self.has_results = True
        is_a_new_optimizer = is_optimizer(learner) and id(learner) not in self._learner_ids
        if is_a_new_optimizer or not self.devices:
            self._learner_ids.add(id(learner))
            self.devices |= devices_of(learner)
        if self.live_loader and not self.training_loop:
            around_the_step = self.loops_in(loops.current_stack())
            if around_the_step:
                self.training_loop = loops.TrainingLoop(around_the_step)
