"""Describes each attribute or variable that reading changes, so that its effect can be judged.

Snapshots show how a value changes: only once, like a cache, or in every read, like a counter. The source of
the sample code shows whether the value can end up in a sample. `ChangedValue` holds both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from loadertune.analysis import flow, objects, updates
from loadertune.analysis.effects import effects_of
from loadertune.analysis.source import place_of
from loadertune.checks.changing_state.probe.snapshots import Holder, Snapshot
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.sample_state import ENTRIES, SampleState, is_shared, methods_of
from loadertune.trial.inspecting.variables import is_the_users_class
from loadertune.trial.inspecting.walking import PLAIN

_BUILT_IN_METHODS = {name for name in (*dir(list), *dir(dict), *dir(set), *dir(str)) if name[0] != "_"}


@dataclass
class ChangedPaths:
    """The paths of the values that reading changed, grouped by when they changed."""

    at_all: list[str]  # These changed at any time.
    on_repeats: list[str]  # These changed even when the very same reads were made again.
    shrinking: list[str]  # These sequences got shorter from one round to the next.
    between_groups: list[str] = field(default_factory=list)  # These change all through a pass.
    # These are the paths in `between_groups` whose object stayed the same, and so was changed in place.
    overwritten: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ChangedValue:
    """One attribute or variable that reading changes, or that its code could change."""

    path: str
    name: str
    written_at: str  # This is the file and line that write the value, or "" if none was found.
    owner_classes: frozenset[str]  # This is empty for a variable that belongs to no class.
    is_the_users: bool  # False for an attribute of a library's object.
    reaches_samples: bool  # True if the source lets the value affect a sample.
    is_a_number: bool
    keeps_changing: bool  # False for a cache, a handle or a scratch buffer.
    was_seen: bool = True  # False if only the source shows the change.
    counts_passes: bool = False  # True if a stream advances it only once in each pass.
    shrinks: bool = False  # True if each pass of a stream leaves it shorter.
    starts_afresh: bool = False  # True if a stream's own code puts it back to a fixed value.
    # For a buffer that each read overwrites, "always" or "by pickling" says when workers would share it.
    shared_buffer: str = ""

    @property
    def may_feed_samples(self) -> bool:
        """True if the value changes with every read and can affect samples.

        A stream's count of its passes does not qualify, nor does a position that the stream resets.
        """
        is_a_streams_own = self.counts_passes or self.starts_afresh
        return self.keeps_changing and self.reaches_samples and not is_a_streams_own


def describe_changes(
    paths: ChangedPaths, snapshot: Snapshot, state: SampleState, is_a_stream: bool
) -> list[ChangedValue]:
    """Returns a description of each value that loading samples changed, or that the source could change.

    Each says whether the value goes on changing when the same samples are loaded again, as a counter does,
    and whether it can end up in a sample. `paths` has the attribute paths that were seen to change.
    """
    changed = _holders_at(paths.at_all + paths.on_repeats, snapshot)
    advancing = _advancing_holders(changed, paths, snapshot, state)
    changed |= advancing
    changes_within_a_pass = _holders_at(paths.between_groups, snapshot)

    handles = frozenset(holder.name for holder in changed.values() if _is_a_handle(holder.value))
    caches = frozenset(holder.name for path, holder in changed.items() if path not in advancing)
    described_values = []
    for path, holder in _one_for_each_name(changed, preferred=advancing).items():
        keeps_changing = path in advancing and not is_shared(holder.value)
        # A handle that was only opened on first use is harmless.
        if not keeps_changing and holder.name in handles:
            continue
        code = replace(_code_around(holder, state), caches=caches, handles=handles)
        described = _described(holder, code, keeps_changing)
        if is_a_stream and keeps_changing:
            is_an_iterator = isinstance(holder.value, Iterator) or _holds_a_native_iterator(holder.value)
            described = replace(
                described,
                counts_passes=path not in changes_within_a_pass and not is_an_iterator,
                starts_afresh=_starts_afresh(holder, code, state),
            )
        if is_a_stream and path in paths.shrinking and path not in changes_within_a_pass:
            described = replace(described, shrinks=True)
        if path in paths.overwritten and path not in advancing:
            described = replace(described, shared_buffer=_when_shared(holder.value))
        # All workers see a change in shared memory, so that matters only for a buffer that they overwrite.
        if described.shared_buffer or not is_shared(holder.value):
            described_values.append(described)
    seen = [holder.name for holder in changed.values()]
    return described_values + changes_only_in_the_source(snapshot, state, seen)


def _advancing_holders(
    changed: dict[str, Holder], paths: ChangedPaths, snapshot: Snapshot, state: SampleState
) -> dict[str, Holder]:
    """Returns the attributes and variables that go on changing as samples are read, keyed by their paths."""
    advancing = _holders_at(paths.on_repeats, snapshot)
    advancing |= _iterators_in_use(snapshot, state)
    # A table that numbers its entries in order of arrival, such as a vocabulary, counts as advancing. Too few
    # new entries may have come up for that order to show in the samples.
    numbered = updates.numbered_names(_users_code(state))
    for path, holder in changed.items():
        if holder.name in numbered:
            advancing[path] = holder
    return advancing


def changes_only_in_the_source(snapshot: Snapshot, state: SampleState, seen: list[str]) -> list[ChangedValue]:
    """Describes the values that the dataset's code writes in a branch that did not run, such as an `except`.

    `seen` has the names of the values that were seen to change, which are left out.
    """
    code = _without_lookalike_methods(_users_code(state), snapshot)
    written: set[str] = set()
    for function in code.functions:
        written.update(write.name for write in effects_of(function).writes)
    accumulated = updates.accumulated_names(code)
    is_a_stream = any(function.co_name == "__iter__" for function in code.functions)

    holders = {}
    for holder in snapshot.holders():
        is_a_candidate = holder.name in written and holder.name not in seen and holder.is_the_users
        if is_a_candidate and not is_shared(holder.value) and not attributes.generator_kind(holder.value):
            holders[holder.path] = holder

    described_values = []
    for holder in _one_for_each_name(holders, preferred={}).values():
        described = _described(holder, code, keeps_changing=holder.name in accumulated)
        described = replace(described, was_seen=False)
        if is_a_stream and described.keeps_changing:
            # The value did not change while samples were read. So it changes at most in the last lines of a
            # pass, which a long stream has had no chance to run.
            starts_afresh = _starts_afresh(holder, code, state)
            described = replace(described, counts_passes=True, starts_afresh=starts_afresh)
        if described.written_at:
            described_values.append(described)
    return described_values


def _without_lookalike_methods(code: flow.SampleCode, snapshot: Snapshot) -> flow.SampleCode:
    """Returns the code that loads samples, without the user's methods that only share a built-in's name.

    For example, `Vocabulary.extend` is left out if the code calls `extend` only on lists.
    """
    objects_names = {"self", "cls"}
    for holder in snapshot.holders():
        if _may_have_the_users_methods(holder.value):
            objects_names.add(holder.name)

    functions = []
    for function in code.functions:
        name = function.co_name
        is_named_like_a_built_in = name in _BUILT_IN_METHODS
        if not is_named_like_a_built_in or objects_names & updates.receivers_of(name, code):
            functions.append(function)
    return replace(code, functions=tuple(functions))


def _may_have_the_users_methods(value: Any) -> bool:
    """Returns True for an object of one of the user's classes, and for a container of those."""
    if is_the_users_class(type(value)):
        return True
    if objects.container_type(value) is None:
        return False
    return is_the_users_class(type(_first_item_of(value)))


def _first_item_of(container: Any) -> Any:
    """Returns the first value that a container stores, or None if it is empty."""
    values = iter(objects.stored_values(container))
    return next(values, None)


def _holders_at(paths: list[str], snapshot: Snapshot) -> dict[str, Holder]:
    """Returns the attribute or variable that holds each path's value, such as `counts` for `counts[3]`.

    Each is keyed by its own path. The internals of libraries are left out, such as a connection pool's count
    of requests.
    """
    holders = {}
    for path in paths:
        holder = snapshot.holder_of(path)
        if holder is not None and (holder.is_the_users or holder.belongs_to_a_part):
            holders[holder.path] = holder
    return holders


def _iterators_in_use(snapshot: Snapshot, state: SampleState) -> dict[str, Holder]:
    """Returns the user's attributes and variables that hold a built-in iterator which the code advances.

    Such an iterator does not show its position, so a call of `next` in the source counts as the change.
    """
    names = updates.advanced_iterators(_users_code(state))
    holders = {}
    for holder in snapshot.holders():
        if holder.name in names and holder.is_the_users and _holds_a_native_iterator(holder.value):
            holders[holder.path] = holder
    return holders


def _holds_a_native_iterator(value: Any) -> bool:
    """Returns True for an iterator such as `itertools.cycle`, and for a container of those."""
    if objects.container_type(value) is not None:
        value = _first_item_of(value)
    return isinstance(value, Iterator) and not objects.attributes_of(value)


def _one_for_each_name(holders: dict[str, Holder], preferred: dict[str, Holder]) -> dict[str, Holder]:
    """Keeps one attribute or variable of each name, choosing one from `preferred` where possible.

    Each of a hundred sub-datasets may have the same counter, and the source is searched by name anyway.
    """
    by_name: dict[str, Holder] = {}
    for holder in sorted(holders.values(), key=lambda holder: holder.path not in preferred):
        by_name.setdefault(holder.name, holder)
    return {holder.path: holder for holder in by_name.values()}


def _described(holder: Holder, code: flow.SampleCode, keeps_changing: bool) -> ChangedValue:
    """Returns the description of one changed attribute or variable, with what the source says about it.

    `keeps_changing` is True for a value that changes with every read, as a counter does and a cache does not.
    """
    owner_class = type(holder.owner)
    if holder.variable is not None:
        owner_class = holder.variable.holder
    base_classes = getattr(owner_class, "__mro__", ())
    owner_classes = frozenset(base.__name__ for base in base_classes)
    is_a_variable = holder.variable is not None and not owner_classes
    return ChangedValue(
        path=holder.path,
        name=holder.name,
        written_at=_place_of_a_write(holder.name, code),
        owner_classes=owner_classes,
        is_the_users=holder.is_the_users,
        reaches_samples=flow.reaches_samples(holder.name, is_a_variable, code),
        is_a_number=_is_a_number(holder.value),
        keeps_changing=keeps_changing,
    )


def _users_code(state: SampleState) -> flow.SampleCode:
    """Returns the user's functions that run when a sample is read, and says which are entry points."""
    held = set()  # These are the transforms and the collate function that are plain functions or methods.
    for thing in state.objects:
        if isinstance(thing, MethodType):
            thing = thing.__func__
        if isinstance(thing, FunctionType):
            held.add(thing.__code__)
    codes = tuple(function.__code__ for function in state.users_functions if function.__name__ != "__init__")
    entries = frozenset(code for code in codes if code.co_name in ENTRIES or code in held)
    return flow.SampleCode(codes, entries | _called_by_libraries(codes))


def _called_by_libraries(codes: tuple[CodeType, ...]) -> frozenset[CodeType]:
    """Returns the functions that none of the others refers to, such as a method that a base class calls."""
    named: set[str] = set()
    for code in codes:
        named |= {read.name for read in effects_of(code).reads}
    return frozenset(code for code in codes if code.co_name not in named)


def _code_around(holder: Holder, state: SampleState) -> flow.SampleCode:
    """Returns the functions to search for writes and uses of this attribute or variable.

    For a value of the user's, those are all the user's functions that load samples. For an attribute of a
    library's object, they are only the methods of that object's class.
    """
    if holder.is_the_users:
        return _users_code(state)
    codes = []
    for name, method in methods_of(type(holder.owner)):
        if name in state.names and name != "__init__":
            codes.append(method.__code__)
    entries = frozenset(code for code in codes if code.co_name in ENTRIES)
    return flow.SampleCode(tuple(codes), entries)


def _starts_afresh(holder: Holder, code: flow.SampleCode, state: SampleState) -> bool:
    """Returns True if a stream resets this value itself: at the end of a pass, or in `set_epoch`."""
    setters = [method.__code__ for name, method in state.methods if name == "set_epoch"]
    owners_methods = {method.__code__ for _, method in methods_of(type(holder.owner))}
    is_a_streams_own = any(method.co_name in ("__iter__", "__next__") for method in owners_methods)
    with_setters = replace(code, functions=(*code.functions, *setters))
    return is_a_streams_own and holder.name in updates.reset_names(with_setters)


def _place_of_a_write(name: str, code: flow.SampleCode) -> str:
    """Returns the first file and line that write `name`, or else the first that read it, or else ""."""
    for function in code.functions:
        for write in effects_of(function).writes:
            if write.name == name:
                return place_of(write.file, write.line)
    # An iterator, or an item that is changed through another variable, is only read by its name.
    for function in code.functions:
        for read in effects_of(function).reads:
            if read.name == name:
                return place_of(read.file, read.line)
    return ""


def _is_a_number(value: Any) -> bool:
    """Returns True for a Python or NumPy number, and for a tensor or an array with no dimensions."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim == 0
    return isinstance(value, int | float | np.number)


def _is_a_handle(value: Any) -> bool:
    """Returns True for an open file, a connection or the like, and for a container of those."""
    if objects.container_type(value) is not None:
        value = _first_item_of(value)
    if isinstance(value, PLAIN):
        return False
    return callable(getattr(type(value), "close", None))


def _when_shared(buffer: Any) -> str:
    """Returns when workers would share this buffer's memory: "always", "by pickling", or "" for never."""
    if isinstance(buffer, torch.Tensor | np.ndarray) and is_shared(buffer):
        return "always"
    if isinstance(buffer, torch.Tensor):
        return "by pickling"  # Pickling a tensor for a worker moves it to shared memory.
    return ""
