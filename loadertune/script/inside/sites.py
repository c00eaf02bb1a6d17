"""The call in the user's code that a loader comes from, and which arguments reach the loader from there."""

import ast
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from loadertune.analysis.source import nodes_of
from loadertune.answer import call_names
from loadertune.frameworks.base import Framework
from loadertune.results import KEYWORDS, CallSite
from loadertune.script.inside import source
from loadertune.script.inside.sample_code import SampleCodeReader
from loadertune.trial.internals import Loader

_TUNED = tuple(keyword.name for keyword in KEYWORDS)
_PASSED_ON = ("dataset", "num_workers", "worker_init_fn", "collate_fn")  # must arrive as they were given
_EDITABLE = (*_TUNED, "dataset", "worker_init_fn", "collate_fn", "timeout")
_LAYERS_IN_A_NAME = 4
_COUNTED_CALLS = ("CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")  # of Python 3.10


@functools.cache
def calls_in(filename: str) -> list[ast.Call]:
    return call_names.calls_among(nodes_of(filename))


def call_at(frame: FrameType) -> ast.Call | None:
    """The one that is running there."""
    found = calls_in(frame.f_code.co_filename)
    positions: Any = getattr(frame.f_code, "co_positions", tuple)()  # from Python 3.11
    _, line, _, column = next(itertools.islice(positions, frame.f_lasti // 2, None), (None,) * 4)
    if column is not None:
        return next(
            (call for call in found if (call.end_lineno, call.end_col_offset) == (line, column)), None
        )
    return _among([call for call in found if frame.f_lineno in (call.lineno, call.func.end_lineno)], frame)


def _among(on_the_line: list[ast.Call], frame: FrameType) -> ast.Call | None:
    """Without columns, a call is known by its count of arguments, and then by its turn on the line."""
    spans = [range(start, end) for start, end, line in frame.f_code.co_lines() if line == frame.f_lineno]
    counts = {
        instruction.offset: instruction.arg
        for instruction in dis.get_instructions(frame.f_code)
        if instruction.opname in _COUNTED_CALLS and any(instruction.offset in span for span in spans)
    }
    count = counts.get(frame.f_lasti)
    alike = [call for call in on_the_line if _count_of(call) == count] or on_the_line
    turns = [offset for offset in counts if counts[offset] == count]
    if turns and len(turns) == len(alike):  # unless a lambda or a comprehension makes some of them
        in_turn = sorted(alike, key=lambda call: (call.end_lineno, call.end_col_offset))
        return in_turn[turns.index(frame.f_lasti)]
    likely = [call for call in alike if "loader" in call_names.name_of(call).lower()] or alike
    return likely[0] if len(likely) == 1 else None


def _count_of(call: ast.Call) -> int | None:
    spreads = any(isinstance(a, ast.Starred) for a in call.args) or any(not k.arg for k in call.keywords)
    return None if spreads else len(call.args) + len(call.keywords)


def _layers(dataset: Any) -> Iterator[type]:
    """Yields the dataset's class, and those of the datasets inside a Subset or the like, at any depth."""
    seen = set()
    while dataset is not None and id(dataset) not in seen:
        seen.add(id(dataset))
        yield type(dataset)
        dataset = getattr(dataset, "__dict__", {}).get("dataset")


def dataset_name(dataset: Any) -> str:
    outermost = itertools.islice(_layers(dataset), _LAYERS_IN_A_NAME)
    return "/".join(kind.__name__ for kind in outermost)


def _files_defining(dataset: Any) -> list[str]:
    """Returns the user's files that define the dataset's class, or that of a dataset which it wraps."""
    files = []
    for kind in _layers(dataset):
        file = source.own_file_of(sys.modules.get(kind.__module__))
        if file:
            files.append(file)
    return files


def site_of(
    stack: list[FrameType], theirs: list[FrameType], dataset: Any, maker: Framework, reader: SampleCodeReader
) -> CallSite:
    """`stack` is from where the loader took its dataset, and `theirs` is the user's part. Innermost first."""
    folder = reader.folder
    theirs = [frame for frame in theirs if frame.f_back]  # the outermost is the trial process's own
    if not theirs:
        return CallSite("<unknown>:0", "", ())
    frame, call = theirs[0], call_at(theirs[0])
    inside = stack[: stack.index(frame)]
    takes, positional = _reach(inside)
    prefix, files = "", {frame.f_code.co_filename: frame for frame in theirs}
    settings = [
        (there, found)
        for name, there in files.items()
        for found in calls_in(name)
        if maker.keyword_prefix and call_names.name_of(found).endswith(maker.call)
    ]
    if len(settings) == 1:
        (frame, call), prefix, takes, positional = settings[0], maker.keyword_prefix, _TUNED, ()
    filename = frame.f_code.co_filename
    read = [*files, *_files_defining(dataset)]
    site = CallSite(
        f"{source.shortened(filename, folder)}:{call.lineno if call else frame.f_lineno}",
        call_names.name_of(call) if call else "",
        _arguments(call, prefix, positional) if call else (),
        dataset=dataset_name(dataset),
        sources=tuple(
            (source.shortened(path, folder), call_names.digest_of(path)) for path in dict.fromkeys(read)
        ),
        callers=tuple(f"{source.shortened(f.f_code.co_filename, folder)}:{f.f_lineno}" for f in theirs),
        checked=reader.read(dataset, _collate_fn_given(inside)),
    )
    if call is None or not any(caller.f_code.co_name == "__init__" for caller in inside):
        return site  # a copy, whose making we did not see
    namesakes = call_names.named(calls_in(filename), site.call)
    return replace(
        site,
        nth=namesakes.index(call),
        namesakes=len(namesakes),
        fingerprint=call_names.fingerprint_of(call),
        outline=call_names.outline_of(call),
        in_package=bool(frame.f_globals.get("__package__")),
        prefix=prefix,
        takes=takes,
        positional=positional,
    )


def as_it_is_checked(site: CallSite, loader: Loader, reader: SampleCodeReader) -> CallSite:
    """Adds the code that the loader has as its trials begin. The script may have set a transform by then."""
    now = reader.read(loader.dataset, loader.collate_fn)
    if site.checked is None or now is None:
        return site
    return replace(site, checked=site.checked.joined(replace(now, makeups=())))


def _collate_fn_given(inside: list[FrameType]) -> Any:
    """The loader has not stored it yet when it takes its dataset."""
    for frame in inside:
        if frame.f_code.co_name == "__init__":
            return frame.f_locals.get("collate_fn")
    return None


def _arguments(call: ast.Call, prefix: str, positional: tuple[str, ...]) -> tuple[str, ...]:
    given = [name for name in positional[: len(call.args)] if name in _TUNED]
    given += [k.arg for k in call.keywords if k.arg and k.arg in [prefix + name for name in _TUNED]]
    spread = (keyword.value for keyword in call.keywords if keyword.arg is None)
    return *given, *(f"**{getattr(value, 'id', '...')}" for value in spread)


def _reach(inside: list[FrameType]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The keywords that get through these calls to the loader, and the names of positional arguments."""
    chain = list(itertools.dropwhile(lambda frame: frame.f_code.co_name != "__init__", inside))
    if not chain:
        return (), ()
    arrived = chain[0].f_locals
    takes = [name for name in _EDITABLE if name in arrived]
    for frame in chain[1:]:
        takes = [name for name in takes if _passes_on(frame, name, arrived[name])]
    code = next((f.f_code for f in chain[::-1] if not f.f_code.co_flags & inspect.CO_VARARGS), None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    is_a_method = bool(code and code.co_name == "__init__") or names[:1] in (("self",), ("cls",))
    return tuple(takes), names[is_a_method:]


def _passes_on(frame: FrameType, name: str, arrived: object) -> bool:
    parameters, call = inspect.getargvalues(frame), call_at(frame)
    if call is None:
        return False
    explicit = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    spreads = [keyword.value for keyword in call.keywords if keyword.arg is None]
    if name not in parameters.args:
        return explicit is None and any(getattr(v, "id", "") == parameters.keywords for v in spreads)
    given = [explicit] if explicit else call.args
    if name in _PASSED_ON:
        is_named = any(getattr(value, "id", None) == name for value in given)
        return parameters.locals.get(name) is arrived and (is_named or bool(spreads and not explicit))
    is_used = any(getattr(node, "id", None) == name for value in given for node in ast.walk(value))
    return is_used or bool(spreads and not explicit)
