"""Records how far a running script has come with its training."""

import ast
from typing import Any, NamedTuple

import torch

from loadertune.script.inside import loops
from loadertune.script.inside.devices import devices_of
from loadertune.script.inside.loaders import SeenLoader


class _LastRead(NamedTuple):
    """How a loader was last read. Of two such tuples, the greater is likelier to be the training loader's."""

    had_gradients: bool
    pass_goes_on: bool


def is_optimizer(optimizer_or_loss: Any) -> bool:
    """Return True for an optimizer, and False for the tensors that a backward pass starts from."""
    return hasattr(optimizer_or_loss, "param_groups")


class Progress:
    """Whether the script has begun to train, and with which loader, in which loop and on which devices."""

    def __init__(self) -> None:
        self.devices: set[str] = set()  # These hold the model. There are none before its first step.
        self.has_learned = False  # True once it has run a backward pass or an optimizer step.
        # True once it has a changed model or partial results, which it must not send anywhere.
        self.has_results = False
        self.training_loop: loops.TrainingLoop | None = None
        self.is_past_the_last_epoch = False
        self._last_reads: dict[SeenLoader, _LastRead] = {}  # The loader that was read last comes last.
        self._optimizer_ids: set[int] = set()
        self._loops_around_the_optimizer: set[ast.AST] = set()

    @property
    def live_loader(self) -> SeenLoader | None:
        """The loader that the model is most likely training on now, or None if no loader has given a batch.

        That is the one read last, except that loaders read with gradients enabled, and those that are not yet
        exhausted, are preferred. So a validation pass in the middle of a step is ignored.
        """
        newest_first = reversed(self._last_reads)
        return max(newest_first, key=lambda seen_loader: self._last_reads[seen_loader], default=None)

    def loops_in(self, stack: loops.Stack) -> list[loops.Loop]:
        """Return the loops that a stack is in, innermost first, except those that also build the optimizer.

        A loop that builds the optimizer goes over seeds or folds, and not over epochs.
        """
        return loops.loops_in(stack, but_not=self._loops_around_the_optimizer)

    def note_batch(self, seen_loader: SeenLoader) -> None:
        """Record that this loader gave the latest batch, and whether gradients were enabled."""
        self._last_reads.pop(seen_loader, None)
        self._last_reads[seen_loader] = _LastRead(torch.is_grad_enabled(), pass_goes_on=True)

    def note_end_of_pass(self, seen_loader: SeenLoader) -> None:
        """Record that this loader is exhausted, so that the next step is less likely to be on its batch."""
        if seen_loader in self._last_reads:
            self._last_reads[seen_loader] = self._last_reads[seen_loader]._replace(pass_goes_on=False)

    def note_new_optimizer(self) -> None:
        """Remember the loops around the building of an optimizer, unless training has begun already.

        Such loops go over seeds or folds, and must not be taken for the loop over epochs.
        """
        if not self.training_loop:
            for loop in loops.loops_in(loops.current_stack()):
                self._loops_around_the_optimizer.add(loop.node)

    def note_learning(self, optimizer_or_loss: Any) -> None:
        """Record a backward pass or an optimizer step, with the model's devices and the loop around it."""
        if not self.has_learned:
            self.devices.clear()  # Those of a pass before training were only a guess.
        self.has_learned = True
        self.has_results = True
        is_a_new_optimizer = (
            is_optimizer(optimizer_or_loss) and id(optimizer_or_loss) not in self._optimizer_ids
        )
        if is_a_new_optimizer or not self.devices:
            self._optimizer_ids.add(id(optimizer_or_loss))
            self.devices |= devices_of(optimizer_or_loss)
        if self.live_loader and not self.training_loop:
            around_the_step = self.loops_in(loops.current_stack())
            if around_the_step:
                self.training_loop = loops.TrainingLoop(around_the_step)
