"""Identifies a call in a source file, so that it can be found again after edits elsewhere in that file.

Line numbers shift with any edit. So a `CallSite` records the name of what is called, the call's position
among the calls of that name, and two hashes of its text. Calls that `apply` has added are not counted, so a
call is still found after it has been edited.
"""

import ast
import hashlib
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path

from loadertune.analysis import source
from loadertune.analysis.definitions import loose_words_of
from loadertune.answer.names import SETTINGS_MODULE
from loadertune.results import CallSite

_LONGEST_NAME = 60
# A call's hash is saved in results, and this few digits cannot confirm a password among its arguments.
_CALL_HASH_DIGITS = 4
_FILE_HASH_DIGITS = 8
_OUR_MODULE = re.compile(rf"{SETTINGS_MODULE}(_\d+)?")
_OUR_FUNCTION = re.compile(r"chained|(\w+_)?(tuned|wrap_dataset|init_worker)")


def calls_among(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    """Returns the user's own calls among these nodes, in the order in which they end in the file.

    Calls that `loadertune apply` has inserted are left out, so that its edits do not shift the positions.
    """
    calls = []
    for node in nodes:
        if isinstance(node, ast.Call) and not is_ours(node):
            calls.append(node)
    return sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset))


def is_ours(node: ast.expr) -> bool:
    """Returns True for a call that `apply` wrote, such as `loader_settings.tuned(DataLoader)`."""
    return isinstance(node, ast.Call) and names_our_function(node.func)


def names_our_function(node: ast.expr) -> bool:
    """Returns True for a function of a module that `apply` wrote, such as `loader_settings.init_worker`."""
    if not isinstance(node, ast.Attribute) or not isinstance(node.value, ast.Name):
        return False
    return bool(_OUR_MODULE.fullmatch(node.value.id) and _OUR_FUNCTION.fullmatch(node.attr))


def callee_of(call: ast.Call) -> ast.expr:
    """Returns what the user calls. That is `DataLoader` in `loader_settings.tuned(DataLoader)(...)` too."""
    wrappers = wrappers_of(call)
    if wrappers:
        return wrappers[-1].args[0]
    return call.func


def wrappers_of(call: ast.Call) -> list[ast.Call]:
    """Returns each `loader_settings.tuned(...)` that `apply` has put around a callee, the outermost first."""
    wrappers = []
    callee = call.func
    while isinstance(callee, ast.Call) and is_ours(callee) and callee.args:
        wrappers.append(callee)
        callee = callee.args[0]
    return wrappers


def is_our_file(path: str) -> bool:
    """Returns True if a file is named like a module that `apply` writes, such as loader_settings.py."""
    return bool(_OUR_MODULE.fullmatch(Path(path).stem))


def name_of(call: ast.Call) -> str:
    """Returns the last name in the callee, or "..." for an expression, which might hold a credential."""
    name = source.name_of(callee_of(call)) or "..."
    return name[:_LONGEST_NAME]


def named(calls: list[ast.Call], name: str) -> list[ast.Call]:
    """Returns the calls whose callee has this name."""
    return [call for call in calls if name_of(call) == name]


def fingerprint_of(call: ast.Call) -> str:
    """Returns a hash of the names and constants in the call, which is the same on any version of Python.

    It is saved with a tuning, so that the call can be recognised later although its line number has changed.
    """
    words = []
    for node in ast.walk(call):
        for field in ("id", "attr", "arg", "value"):
            content = getattr(node, field, None)
            if isinstance(content, str | int | float):
                words.append(ascii(content))
    return _short_hash(words)


def outline_of(call: ast.Call) -> str:
    """Returns a hash of the call that stays the same when a path or a seed inside an argument is edited.

    A constant that is a whole argument, such as the batch size, does count.
    """
    values = list(call.args)
    keyword_names = []
    for keyword in call.keywords:
        values.append(keyword.value)
        keyword_names.append(keyword.arg or "**")
    constants = [ascii(value.value) for value in values if isinstance(value, ast.Constant)]
    return _short_hash([*constants, *keyword_names, *loose_words_of(call)])


def _short_hash(words: list[str]) -> str:
    text = " ".join(words)
    return hashlib.sha256(text.encode()).hexdigest()[:_CALL_HASH_DIGITS]


def is_as_tuned(call: ast.Call, site: CallSite) -> bool:
    """Returns True if the call is written as it was in the tuning, apart from paths, seeds and the like.

    `site` is the record of the call that the tuning saved.
    """
    return fingerprint_of(call) == site.fingerprint or outline_of(call) == site.outline


def call_of(site: CallSite, calls: list[ast.Call]) -> ast.Call | None:
    """Finds the call that a tuning recorded as `site` among its file's present calls, or returns None.

    It is normally at the same position among the calls of its name. If such calls have been added or
    removed, it is found by its text. If the call itself has been edited, only its position is left to go by.
    """
    same_name = named(calls, site.call)
    same_position = None
    if 0 <= site.nth < len(same_name):
        same_position = same_name[site.nth]
        if is_ours(same_position.func) or fingerprint_of(same_position) == site.fingerprint:
            return same_position

    same_text = [call for call in same_name if fingerprint_of(call) == site.fingerprint]
    if not same_text:
        same_text = [call for call in same_name if outline_of(call) == site.outline]
    # Earlier releases did not count the calls, and saved 0.
    calls_were_added_or_removed = site.namesakes not in (0, len(same_name))
    if calls_were_added_or_removed and len(same_text) == 1:
        return same_text[0]
    return same_position


def digest_of(path: str | Path) -> str:
    """Returns a hash of a source file, or an empty string if the file cannot be read.

    The kind of line ends, blank lines and spaces at the end of a line do not count, as editors change those.
    """
    try:
        text = importlib.util.decode_source(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    content = "\n".join(lines).encode(errors="backslashreplace")
    return hashlib.sha256(content).hexdigest()[:_FILE_HASH_DIGITS]


def changed_files(sites: Iterable[CallSite], folder: Path, must_exist: bool = True) -> list[str]:
    """Returns the files that built these loaders or define their datasets, and have changed since the tuning.

    A file that is missing counts as changed only if `must_exist`.
    """
    saved_digests: dict[str, str] = {}
    for site in sites:
        saved_digests.update(site.sources)
    changed = []
    for name, saved_digest in saved_digests.items():
        if not saved_digest:
            continue  # The tuning could not read this file.
        path = folder / name.replace("\\", "/")
        if os.path.isfile(path):
            if digest_of(path) != saved_digest:
                changed.append(name)
        elif must_exist:
            changed.append(name)
    return changed
