"""Rehearses the loops that a script is in, and says what the rest of its run will read."""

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
_FUEL_FOR_A_GLANCE = 5_000
_FUEL = 600_000


@dataclass(frozen=True)
class Forecast:
    main: Reads
    others: dict[LoaderKey, Reads]
    is_complete: bool  # False if the run is too long to go through, so that these are its first reads only.
    may_end_sooner: bool  # True if the loops have a way out whose condition is unknown.
    source: str

    @property
    def batches_a_pass(self) -> int | None:
        """The mean length of the main loader's passes but for the last, which the run's end may cut."""
        whole_passes = len(self.main.starts) - 1
        if whole_passes < 1:
            return self.main.batches if self.is_complete else None
        return round(self.main.batches_before_the_last_pass / whole_passes)

    @property
    def batches_of_one_loader(self) -> int:
        """A loader that is built for each fold has only that fold's epochs to earn its workers' start."""
        is_built_for_each_fold = 0 < self.main.builds < len(self.main.starts)
        return self.main.batches // self.main.builds if is_built_for_each_fold else self.main.batches

    def passes_during(self, main_batches: int, reads: Reads) -> int:
        """Returns another loader's passes in a run of that length, which may exceed what was rehearsed."""
        passes = len(reads.starts)
        batches_between = self.main.batches / passes
        if not self.is_complete and reads.starts[-1] > reads.starts[0]:
            batches_between = (reads.starts[-1] - reads.starts[0]) / (passes - 1)
        return max(1, round(main_batches / batches_between))


class Rehearsal:
    """Is made at the first step, and keeps the values that the script's variables have then."""

    def __init__(
        self,
        main: SeenLoader,
        loaders: list[SeenLoader],
        stack: Stack,
        loops: list[Loop],
        loops_at_the_fetch: list[Loop],
        folder: str,
    ) -> None:
        """`stack` and `loops` are from now. All loops are given innermost first, and `loops` is not empty."""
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
        # The top level's numbers are copied whole, since a glance does not reach all that the loop uses.
        self._at_first: dict[Member, object] = {}
        for name, value in list(frame.f_globals.items()):
            if type(value) is int:
                self._at_first[Member(id(frame.f_globals), name, True, frame.f_globals)] = value

        taking_an_item = [loop.node for loop in loops_at_the_fetch[:1] if not loop.in_body]
        self._position = Position(
            loops=frozenset(loop.node for loop in loops),
            loop_over_batches=taking_an_item[0] if taking_an_item else None,
            counted=_counted_already(stack, loops),
        )
        self._written: set[Member] = set()
        self._run(_FUEL_FOR_A_GLANCE, growth={})

    @functools.cached_property
    def forecast(self) -> Forecast | None:
        """Is first asked for after a few real steps. It is None if the loops cannot be followed."""
        forecast = self._run(_FUEL, self._growth())
        if forecast is None or not forecast.main.batches:
            return None
        if forecast.is_complete and forecast.main.batches < self._main.fetches - 1:
            logger.debug("The rehearsal is not used, since the script has already read more than it did.")
            return None
        return forecast

    def _growth(self) -> dict[Member, float]:
        """Returns how much each counter that the rehearsal never writes has grown with each real batch."""
        batches = self._main.fetches - self._fetches_at_first + 1
        growth = {}
        for member, first in self._at_first.items():
            if type(first) is int and member not in self._written:
                now = member.present_value()
                if type(now) is int and now > first:
                    # It may count batches, or the updates of every few batches.
                    growth[member] = 1 / max(1, round(batches / (now - first)))
        return growth

    def _run(self, fuel: int, growth: dict[Member, float]) -> Forecast | None:
        tally = Tally(self._main, self._loaders)
        memory = Memory(tally, self._at_first, growth)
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
        others = {key: reads for key, reads in tally.reads.items() if key is not self._main and reads.starts}
        place = f"the loop at {source.shortened(self._file, self._folder)}:{self._loop.lineno}"
        return Forecast(tally.reads[self._main], others, is_complete, statements.may_end_sooner, place)


def _counted_already(stack: Stack, loops: list[Loop]) -> frozenset[ast.AugAssign]:
    """Returns the statements like `step += 1` that the script has passed in the present turn of its loops."""
    line_of = dict(stack)
    counted = set()
    for loop in loops:
        for statement in loop.node.body:
            if isinstance(statement, ast.AugAssign) and statement.lineno < line_of[loop.frame]:
                counted.add(statement)
    return frozenset(counted)
