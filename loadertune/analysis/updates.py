"""Recognises how the code that loads samples updates a value, as by counting, numbering or resetting.

A few dozen reads may never take the branch that updates a value, so the source has to show the update.
"""

import ast

from loadertune.analysis import source
from loadertune.analysis.flow import SampleCode, objects_behind, without_indexing

_ACCUMULATING_CALLS = {"append", "appendleft", "extend", "insert"}
_ADVANCING_CALLS = {"next", "islice"}


def accumulated_names(code: SampleCode) -> set[str]:
    """Returns the names that some statement changes further each time that it runs.

    Such statements are `self.calls += 1`, `self.bank.append(row)` and `self.ids[word] = len(self.ids)`.
    """
    names = _counters(code) | _growing_lists(code)
    for node in code.nodes:
        match node:
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
                # A list that is used as a set, such as one of known bad files, only saves trying them again.
                names.discard(source.name_of(container))
    return _with_their_origins(names, code) | numbered_names(code)


def numbered_names(code: SampleCode) -> set[str]:
    """Returns the names of the containers that number their entries as they come, as a vocabulary does.

    That is done by `ids[word] = len(ids)`, by `ids[word] = self.next_id` with a counter, and by
    `words.append(word)` with `words.index(word)`.
    """
    counters = _counters(code)
    growing_lists = _growing_lists(code)
    names = set()
    for node in code.nodes:
        match node:
            case ast.Assign(targets=[ast.Subscript(value=mapping)], value=value):
                if _is_the_next_number(value, mapping, counters):
                    names.add(source.name_of(mapping))
            case ast.Call(func=ast.Attribute(value=mapping, attr="setdefault"), args=[_, value]):
                if _is_the_next_number(value, mapping, counters):
                    names.add(source.name_of(mapping))
            case ast.Call(func=ast.Attribute(value=container, attr="index")):
                if source.name_of(container) in growing_lists:
                    names.add(source.name_of(container))
    return _with_their_origins(names, code)


def reset_names(code: SampleCode) -> set[str]:
    """Returns the names that the code resets, as `self.position = 0` does, without using their old value."""
    names = set()
    for node in code.nodes:
        if not isinstance(node, ast.Assign):
            continue
        used = {source.name_of(part) for part in ast.walk(node.value) if isinstance(part, ast.expr)}
        for target in node.targets:
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            assigned = {source.name_of(part) for part in parts}
            names |= assigned - used
    return names


def advanced_iterators(code: SampleCode) -> set[str]:
    """Returns the names of the iterators that the code advances, such as `reader` in `next(self.reader)`."""
    names: set[str] = set()
    for node in code.nodes:
        if isinstance(node, ast.Call) and source.name_of(node.func) in _ADVANCING_CALLS and node.args:
            names.update(map(source.name_of, objects_behind(node.args[0])))
    return _with_their_containers(names, code)


def receivers_of(method: str, code: SampleCode) -> set[str]:
    """Returns the names of the objects on which the code uses this method.

    For the method `add` and the code `self.vocabulary.add(word)`, that is `vocabulary`.
    """
    names: set[str] = set()
    for node in code.nodes:
        if isinstance(node, ast.Attribute) and node.attr == method:
            names.update(map(source.name_of, objects_behind(node.value)))
    return _with_their_containers(names, code)


def _with_their_containers(names: set[str], code: SampleCode) -> set[str]:
    """Returns the names, and those of the containers that they are taken from.

    For the name `pool` and the code `pool = self.pools[label]`, the result also has `pools`.
    """
    containers: set[str] = set()
    for node in code.nodes:
        if isinstance(node, ast.Assign) and source.name_of(node.targets[0]) in names:
            containers.update(map(source.name_of, objects_behind(node.value)))
        elif isinstance(node, ast.For | ast.comprehension) and source.name_of(node.target) in names:
            containers.update(map(source.name_of, objects_behind(node.iter)))
    return names | containers


def _counters(code: SampleCode) -> set[str]:
    """Returns the names in statements such as `self.calls += 1` and `self.calls = self.calls + 1`."""
    names = set()
    for node in code.nodes:
        match node:
            case ast.AugAssign(target=target):
                names.add(source.name_of(without_indexing(target)))
            case ast.Assign(targets=[target], value=ast.BinOp(left=left, op=ast.Add() | ast.Sub())):
                if ast.unparse(target) == ast.unparse(left):
                    names.add(source.name_of(without_indexing(target)))
    return names


def _growing_lists(code: SampleCode) -> set[str]:
    """Returns the names of the lists that the code adds to, as by `append` or `extend`."""
    names = set()
    for node in code.nodes:
        match node:
            case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _ACCUMULATING_CALLS:
                names.add(source.name_of(container))
    return names


def _is_the_next_number(value: ast.expr, mapping: ast.expr, counters: set[str]) -> bool:
    """Returns True if the value stored in `mapping` is a running number: `len(mapping)`, or a counter."""
    if f"len({ast.unparse(mapping)})" in ast.unparse(value):
        return True
    # Only an attribute counts. A local variable with a `+=` is more likely a sample that is being worked on.
    return isinstance(value, ast.Attribute) and value.attr in counters


def _with_their_origins(names: set[str], code: SampleCode) -> set[str]:
    """Returns the names, and those that they are aliases of.

    For the name `table` and the code `table = self.ids`, the result also has `ids`.
    """
    origins = set()
    for node in code.nodes:
        if isinstance(node, ast.Assign) and source.name_of(node.targets[0]) in names:
            origins.add(source.name_of(node.value))
    return (names | origins) - {""}
