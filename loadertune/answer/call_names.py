"""Names a call in a file, in ways that outlast an edit elsewhere in it."""

import ast
import hashlib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

from loadertune.analysis.definitions import loose_words_of
from loadertune.answer.names import SETTINGS_MODULE
from loadertune.results import CallSite

_LONGEST_NAME = 60


def calls_among(nodes: Iterable[ast.AST]) -> list[ast.Call]:
    """In the order in which they end."""
    calls = (node for node in nodes if isinstance(node, ast.Call) and not is_ours(node))
    return sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset))


def is_ours(node: ast.expr) -> bool:
    """Whether it is a call that `apply` wrote."""
    owner = getattr(getattr(node, "func", None), "value", None)
    return isinstance(node, ast.Call) and isinstance(owner, ast.Name) and owner.id.startswith(SETTINGS_MODULE)


def callee_of(call: ast.Call) -> ast.expr:
    """What the user calls, even after `apply` has wrapped it."""
    return next(iter(getattr(call.func, "args", ())), call.func) if is_ours(call.func) else call.func


def name_of(call: ast.Call) -> str:
    """Only a name is quoted, since an expression may hold a credential."""
    callee = callee_of(call)
    return str(getattr(callee, "id", getattr(callee, "attr", "...")))[:_LONGEST_NAME]


def named(calls: list[ast.Call], name: str) -> list[ast.Call]:
    return [call for call in calls if name_of(call) == name]


def fingerprint_of(call: ast.Call) -> str:
    """Returns a hash of the call that is the same on any Python, and too short to confirm a password."""
    parts = (
        getattr(node, field, None) for node in ast.walk(call) for field in ("id", "attr", "arg", "value")
    )
    words = [ascii(part) for part in parts if isinstance(part, str | int | float)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:4]


def outline_of(call: ast.Call) -> str:
    """Returns a hash of the call that stays the same when a path or a seed inside an argument is edited."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    words = [ascii(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
    words += [keyword.arg or "**" for keyword in call.keywords]
    return hashlib.sha256(" ".join([*words, *loose_words_of(call)]).encode()).hexdigest()[:4]


def is_as_tuned(call: ast.Call, site: CallSite) -> bool:
    return fingerprint_of(call) == site.fingerprint or outline_of(call) == site.outline


def call_of(site: CallSite, calls: list[ast.Call]) -> ast.Call | None:
    """Finds a site's call among those of its file. If it has been edited, only its turn is left to go by."""
    namesakes = named(calls, site.call)
    in_its_turn = namesakes[site.nth] if 0 <= site.nth < len(namesakes) else None
    if in_its_turn and (is_ours(in_its_turn.func) or fingerprint_of(in_its_turn) == site.fingerprint):
        return in_its_turn
    identical = [call for call in namesakes if fingerprint_of(call) == site.fingerprint]
    alike = identical or [call for call in namesakes if outline_of(call) == site.outline]
    if len(alike) == 1 and site.namesakes not in (0, len(namesakes)):
        return alike[0]
    return in_its_turn


def digest_of(path: str | Path) -> str:
    """Line ends and what an editor trims do not count. Empty if the file is unreadable."""
    try:
        text = importlib.util.decode_source(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ""
    text = "\n".join(filter(None, map(str.rstrip, text.splitlines())))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def changed_files(sites: Iterable[CallSite], folder: Path, must_exist: bool = True) -> list[str]:
    """Of those that built the loaders or define their datasets."""
    changed = []
    for name, digest in dict(source for site in sites for source in site.sources).items():
        path = folder / name.replace("\\", "/")
        if digest and (digest_of(path) != digest if os.path.isfile(path) else must_exist):
            changed.append(name)
    return changed
