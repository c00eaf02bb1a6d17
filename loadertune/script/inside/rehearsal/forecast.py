"""Predicts how often the rest of a script's run reads each loader, from a dry run of its loops.

The dry run is called a rehearsal, and this package's docstring describes it. It runs twice. A short one, at
the first step, records the starting values of the variables that the loops use. The full one, a few real
steps later, also knows how fast the counters that it cannot see being written have grown.
"""

import ast
import functools
import logging
from dataclasses import dataclass

from loadertune.script.inside import source
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.loops import Loop, Stack
from loadertune.script.inside.rehearsal.expressions import OutOfFuel
from loadertune.script.inside.rehearsal.memory import Member, Memory, Scope, as_plain
from loadertune.script.inside.rehearsal.stand_ins import LoaderKey, Reads, Tally
from loadertune.script.inside.rehearsal.statements import Exit, LostTrack, Position, Statements

logger = logging.getLogger(__name__)

# Work is limited by a count and not by a clock, so that all ranks come to the same forecast.
_FUEL_FOR_THE_SHORT_RUN = 5_000
_FUEL = 600_000


@dataclass(frozen=True)
class Forecast:
    """How the whole run would read the training loader, which is `main`, and each other loader."""

    main: Reads
    others: dict[LoaderKey, Reads]
    is_complete: bool  # False if the run is too long to go through, so that these are its first reads only.
    may_end_sooner: bool  # True if the loops have a `break` or a `return` whose condition is unknown.
    source: str  # This names the outermost loop for the user.

    @property
    def batches_a_pass(self) -> int | None:
        """The mean number of batches in a training epoch, without the last epoch, which may end early."""
        whole_passes = len(self.main.starts) - 1
        if whole_passes < 1:
            return self.main.batches if self.is_complete else None
        return round(self.main.batches_before_the_last_pass / whole_passes)

    @property
    def batches_of_one_loader(self) -> int:
        """The training batches that one loader object serves: those of one fold if each fold builds its own.

        Such a loader has only its own fold's epochs in which to repay the start of its workers.
        """
        is_built_for_each_fold = 0 < self.main.builds < len(self.main.starts)
        if is_built_for_each_fold:
            return self.main.batches // self.main.builds
        return self.main.batches

    def passes_during(self, main_batches: int, reads: Reads) -> int:
        """Return how often another loader is iterated over in a run of `main_batches` training batches.

        `reads` is what the dry run of the script's loops counted for that loader. It is scaled, since the dry
        run may have covered only the start of the run.
        """
        passes = len(reads.starts)
        batches_between = self.main.batches / passes
        if not self.is_complete and reads.starts[-1] > reads.starts[0]:
            batches_between = (reads.starts[-1] - reads.starts[0]) / (passes - 1)
        return max(1, round(main_batches / batches_between))


class Rehearsal:
    """A dry run of the loops around a script's step, which counts the batches that each loader would give.

    It is created at the first step, and keeps the values that the script's variables have then.
    """

    def __init__(
        self,
        main: SeenLoader,
        loaders: list[SeenLoader],
        stack: Stack,
        loops: list[Loop],
        loops_at_the_fetch: list[Loop],
        folder: str,
    ) -> None:
        """Record the script's present variables and its position in its loops.

        `main` is the training loader. `stack` and `loops` are from now, and `loops_at_the_fetch` is from the
        last fetch. All loops are given innermost first, and `loops` is not empty.
        """
        self._main = main
        self._loaders = loaders
        self._folder = folder
        self._fetches_at_first = max(1, main.fetches)
        outermost = loops[-1]
        frame = outermost.frame
        self._loop = outermost.node
        self._file = frame.f_code.co_filename
        self._globals = frame.f_globals
        self._locals = {}
        if frame.f_locals is not frame.f_globals:
            self._locals = {name: as_plain(value) for name, value in frame.f_locals.items()}
        # All global integers are copied, since the short run may not reach all that the loop uses.
        self._first_values: dict[Member, object] = {}
        for name, value in list(frame.f_globals.items()):
            if type(value) is int:
                member = Member(id(frame.f_globals), name, is_item=True, owner=frame.f_globals)
                self._first_values[member] = value

        loop_over_batches = None
        if loops_at_the_fetch and not loops_at_the_fetch[0].in_body:
            loop_over_batches = loops_at_the_fetch[0].node
        self._position = Position(
            loops=frozenset(loop.node for loop in loops),
            loop_over_batches=loop_over_batches,
            counted=_counted_already(stack, loops),
        )
        self._written: set[Member] = set()
        self._run(_FUEL_FOR_THE_SHORT_RUN, growth={})

    @functools.cached_property
    def forecast(self) -> Forecast | None:
        """How often the whole run would read each loader, according to a full dry run of its loops.

        It is None if the loops cannot be followed, or if the script has already read more than predicted. It
        is computed once, and should first be asked for after a few real steps.
        """
        forecast = self._run(_FUEL, self._growth())
        if forecast is None or not forecast.main.batches:
            return None
        if forecast.is_complete and forecast.main.batches < self._main.fetches - 1:
            logger.debug("The rehearsal is not used, since the script has already read more than it did.")
            return None
        return forecast

    def _growth(self) -> dict[Member, float]:
        """Return how much each of the script's counters has grown for each real training batch so far.

        This covers only the integers that the dry run reads but never assigns, such as a step count that a
        library keeps. The dry run then advances them at that rate.
        """
        batches = self._main.fetches - self._fetches_at_first + 1
        growth = {}
        for member, first in self._first_values.items():
            if type(first) is int and member not in self._written:
                now = member.present_value()
                if type(now) is int and now > first:
                    # It may count batches, or the updates of every few batches.
                    batches_for_each_count = max(1, round(batches / (now - first)))
                    growth[member] = 1 / batches_for_each_count
        return growth

    def _run(self, fuel: int, growth: dict[Member, float]) -> Forecast | None:
        """Dry-run the outermost training loop, and return how often it reads each loader.

        The result is None if the loop cannot be followed. `fuel` limits how many syntax nodes are visited.
        `growth` says how much each counter that the loop does not visibly assign grows with each batch.
        """
        tally = Tally(self._main, self._loaders)
        memory = Memory(tally, self._first_values, growth)
        statements = Statements(tally, memory, self._position, self._folder, fuel)
        scope = Scope(self._file, dict(self._locals), self._globals, is_running=True)
        is_complete = True
        try:
            statements.run([self._loop], scope)
        except (Exit, StopIteration):
            pass
        except OutOfFuel:
            is_complete = False
        except LostTrack:
            logger.debug("The rehearsal is not used, since the turns of a loop are unknown.")
            return None
        except Exception as error:  # The script's own objects may raise anything when they are looked into.
            logger.debug("The rehearsal is not used, since it met %r.", error)
            return None
        self._written = set(memory.written)
        others = {}
        for key, reads in tally.reads.items():
            if key is not self._main and reads.starts:
                others[key] = reads
        place = f"the loop at {source.shortened(self._file, self._folder)}:{self._loop.lineno}"
        return Forecast(tally.reads[self._main], others, is_complete, statements.may_end_sooner, place)


def _counted_already(stack: Stack, loops: list[Loop]) -> frozenset[ast.AugAssign]:
    """Return the statements like `step += 1` that the script has run in the current iteration of its loops.

    The dry run of the loops begins that iteration again, and must not apply them twice.
    """
    line_of = dict(stack)
    counted = set()
    for loop in loops:
        for statement in loop.node.body:
            if isinstance(statement, ast.AugAssign) and statement.lineno < line_of[loop.frame]:
                counted.add(statement)
    return frozenset(counted)
