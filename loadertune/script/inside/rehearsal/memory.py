"""The script's variables, attributes and items, as a rehearsal sees them. Its writes go to a copy."""

import builtins
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loadertune import frameworks
from loadertune.script.inside.rehearsal.stand_ins import UNKNOWN, Opaque, StandIn, Tally

_MISSING = object()
PLAIN = (int, float, bool, str, type(None))


@dataclass(frozen=True)
class Member:
    """An attribute or an item of one of the script's objects."""

    owner_id: int
    name: Any
    is_item: bool
    owner: Any = field(compare=False)

    def present_value(self) -> Any:
        try:
            value = self.owner[self.name] if self.is_item else getattr(self.owner, self.name)
        except Exception:  # The script's own objects may raise anything when they are looked into.
            return UNKNOWN
        return as_plain(value)


@dataclass
class Scope:
    """One call of a function, or a module's top level."""

    file: str
    local: dict[str, Any]
    globals: dict[str, Any]
    global_names: set[str] = field(default_factory=set)  # A `global` statement has named these.
    is_running: bool = False  # True for the frame that is really in the loop.
    may_have_returned: bool = False


def as_plain(value: Any) -> Any:
    """Turns NumPy's whole numbers into Python's, and a progress bar into what it goes over."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if issubclass(kind, numbers.Integral):
        return int(value)
    if str(kind.__module__).startswith("tqdm") and getattr(value, "iterable", None) is not None:
        return value.iterable
    return value


class Memory:
    def __init__(self, tally: Tally, at_first: dict[Member, Any], growth: Mapping[Member, float]) -> None:
        """`at_first` gains each member's value as it is first read, and may come from an earlier rehearsal.

        `growth` says how much a number was seen to grow with each real batch. It is for the counters that
        the rehearsal finds no write to, such as a library's.
        """
        self._tally = tally
        self._at_first = at_first
        self._growth = growth
        self.written: dict[Member, Any] = {}
        self.known_writes = 0
        # While a branch runs that may not be taken, this has the place and the old value of each write.
        self.journal: list[tuple[dict[Any, Any], Any, Any]] | None = None

    def variable(self, name: str, scope: Scope) -> Any:
        value = scope.local.get(name, _MISSING)
        if value is not _MISSING:
            return value
        if name in scope.globals:
            return self.member(scope.globals, name, is_item=True)
        assigned_only_here = Member(id(scope.globals), name, True, scope.globals)
        return self.written.get(assigned_only_here, vars(builtins).get(name, UNKNOWN))

    def set_variable(self, name: str, value: Any, scope: Scope) -> None:
        if name in scope.global_names or (scope.is_running and not scope.local):
            self.set_member(scope.globals, name, value, is_item=True)
        else:
            self._write(scope.local, name, value, scope.local.get(name, _MISSING))

    def member(self, owner: Any, name: Any, is_item: bool) -> Any:
        if isinstance(owner, StandIn) and not isinstance(owner.key, str):
            owner = owner.key.loader()
        if isinstance(owner, Opaque | StandIn) or owner is None or type(name) not in PLAIN:
            return UNKNOWN
        member = Member(id(owner), name, is_item, owner)
        value = self.written.get(member, _MISSING)
        if value is not _MISSING:
            return value
        for framework in frameworks.FRAMEWORKS:
            if name in framework.step_flags:
                return framework.step_flag(owner, self._tally.main_batches)
        if member not in self._at_first:
            self._at_first[member] = member.present_value()
        value = self._at_first[member]
        if member in self._growth:
            return value + int(self._growth[member] * max(0, self._tally.main_batches - 1))
        return value

    def set_member(self, owner: Any, name: Any, value: Any, is_item: bool) -> None:
        if isinstance(owner, Opaque | StandIn) or type(name) not in PLAIN:
            return
        member = Member(id(owner), name, is_item, owner)
        old = self.written.get(member, self._at_first.get(member, _MISSING))
        self._write(self.written, member, value, old)

    def _write(self, place: dict[Any, Any], key: Any, value: Any, old: Any) -> None:
        place[key] = value
        if not isinstance(value, Opaque):
            self.known_writes += 1
        if self.journal is not None:
            self.journal.append((place, key, old))

    def forget(self, writes: list[tuple[dict[Any, Any], Any, Any]]) -> None:
        """Makes unknown whatever these writes changed, since they may not have happened."""
        for place, key, old in writes:
            if old is not _MISSING and place[key] is not old:
                place[key] = UNKNOWN
