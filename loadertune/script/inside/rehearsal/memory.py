"""Holds the script's variables, attributes and items during a rehearsal, which is a dry run of its loops.

Reads start from the script's real values. Writes go to a separate table, so the real objects never change.
"""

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
        """Return the value that the real script has there now, or UNKNOWN if reading it raises."""
        try:
            value = self.owner[self.name] if self.is_item else getattr(self.owner, self.name)
        except Exception:  # The script's own objects may raise anything when they are looked into.
            return UNKNOWN
        return as_plain(value)


@dataclass
class Scope:
    """The variables of one interpreted call of a function, or of a module's top level."""

    file: str
    local: dict[str, Any]
    globals: dict[str, Any]
    global_names: set[str] = field(default_factory=set)  # A `global` statement has named these.
    is_running: bool = False  # True for the frame that is really in the loop.
    may_have_returned: bool = False  # True once a `return` under an unknown condition has been passed.


def as_plain(value: Any) -> Any:
    """Return a NumPy integer as an int, a tqdm bar as the iterable inside it, and all else unchanged.

    The dry run of a script's loops computes only with built-in numbers, and must not advance a real bar.
    """
    kind = type(value)
    if kind in PLAIN:
        return value
    if issubclass(kind, numbers.Integral):
        return int(value)
    if str(kind.__module__).startswith("tqdm") and getattr(value, "iterable", None) is not None:
        return value.iterable
    return value


class Memory:
    """The script's values as a dry run of its loops sees them: the real ones, under the dry run's writes."""

    def __init__(self, tally: Tally, first_values: dict[Member, Any], growth: Mapping[Member, float]) -> None:
        """Start with no writes, so that every read gives the script's real value.

        `first_values` gains the real value of each attribute or item when it is first read. Dry runs share
        it, so that all start from the same state. `growth` says how much a number was seen to grow with each
        real batch. It is for the counters that the dry run finds no write to, such as a library's.
        """
        self._tally = tally
        self._first_values = first_values
        self._growth = growth
        self.written: dict[Member, Any] = {}
        self.known_writes = 0  # This counts the writes whose value was known.
        # While a branch runs that may not be taken, this has the place and the old value of each write.
        self.journal: list[tuple[dict[Any, Any], Any, Any]] | None = None

    def variable(self, name: str, scope: Scope) -> Any:
        """Return a name's value, looking among the locals, the globals and the built-ins in turn."""
        value = scope.local.get(name, _MISSING)
        if value is not _MISSING:
            return value
        if name in scope.globals:
            return self.member(scope.globals, name, is_item=True)
        # The rehearsal may have assigned a global that the real script does not have yet.
        new_global = Member(id(scope.globals), name, is_item=True, owner=scope.globals)
        if new_global in self.written:
            return self.written[new_global]
        return vars(builtins).get(name, UNKNOWN)

    def set_variable(self, name: str, value: Any, scope: Scope) -> None:
        """Assign a variable in the dry run only, leaving the script's real one as it is.

        It is a global at the top level or after a `global` statement.
        """
        if name in scope.global_names or (scope.is_running and not scope.local):
            self.set_member(scope.globals, name, value, is_item=True)
        else:
            old = scope.local.get(name, _MISSING)
            self._write(scope.local, name, value, old)

    def member(self, owner: Any, name: Any, is_item: bool) -> Any:
        """Return `owner[name]` if `is_item`, or else the attribute, as it is at this point of the dry run.

        A value that the dry run has assigned comes first. Otherwise it is the real value when it was first
        read. A counter that a library keeps is advanced by as much as the batches so far would have added.
        """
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
        if member not in self._first_values:
            self._first_values[member] = member.present_value()
        value = self._first_values[member]
        if member in self._growth:
            batches_since_the_first = max(0, self._tally.main_batches - 1)
            return value + int(self._growth[member] * batches_since_the_first)
        return value

    def set_member(self, owner: Any, name: Any, value: Any, is_item: bool) -> None:
        """Record a write to an item or an attribute, without changing the real object."""
        if isinstance(owner, Opaque | StandIn) or type(name) not in PLAIN:
            return
        member = Member(id(owner), name, is_item, owner)
        old = self.written.get(member, self._first_values.get(member, _MISSING))
        self._write(self.written, member, value, old)

    def _write(self, place: dict[Any, Any], key: Any, value: Any, old: Any) -> None:
        """Store `place[key] = value`, and log the old value if the running branch may not really be taken.

        `forget` later uses that log to make the changed values UNKNOWN.
        """
        place[key] = value
        if not isinstance(value, Opaque):
            self.known_writes += 1
        if self.journal is not None:
            self.journal.append((place, key, old))

    def forget(self, writes: list[tuple[dict[Any, Any], Any, Any]]) -> None:
        """Set whatever these logged writes changed to UNKNOWN, since the real script may not make them."""
        for place, key, old in writes:
            if old is not _MISSING and place[key] is not old:
                place[key] = UNKNOWN
