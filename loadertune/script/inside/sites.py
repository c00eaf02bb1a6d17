"""Finds the call in the user's code that builds a loader, and which keywords reach the loader from it.

`apply` edits that call, and `exec` recognizes the loader by it. The call may go through a subclass or a
library's function, so we follow the frames in between to see which arguments each of them passes on.
"""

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
# These arguments count as passed on only if they reach the loader unchanged.
_PASSED_ON = ("dataset", "num_workers", "worker_init_fn", "collate_fn")
_EDITABLE = (*_TUNED, "dataset", "worker_init_fn", "collate_fn", "timeout")
_LAYERS_IN_A_NAME = 4
# In Python 3.10, these instructions make a call, and their operand is its number of arguments.
_COUNTED_CALLS = ("CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD")
_BYTES_IN_AN_INSTRUCTION = 2


@functools.cache
def calls_in(filename: str) -> list[ast.Call]:
    """Return the syntax nodes of all the calls in a source file."""
    return call_names.calls_among(nodes_of(filename))


def call_at(frame: FrameType) -> ast.Call | None:
    """Return the syntax node of the call that a frame is running now, or None if it cannot be told."""
    calls = calls_in(frame.f_code.co_filename)
    end = _end_of_the_running_expression(frame)
    if end is None:
        on_the_line = [call for call in calls if frame.f_lineno in (call.lineno, call.func.end_lineno)]
        return _running_call_among(on_the_line, frame)
    for call in calls:
        if (call.end_lineno, call.end_col_offset) == end:
            return call
    return None


def _end_of_the_running_expression(frame: FrameType) -> tuple[int, int] | None:
    """Return the line and column at which the frame's running expression ends, if Python records columns."""
    co_positions = getattr(frame.f_code, "co_positions", None)  # Python 3.11 added this.
    if co_positions is None:
        return None
    instruction_number = frame.f_lasti // _BYTES_IN_AN_INSTRUCTION
    from_that_instruction = itertools.islice(co_positions(), instruction_number, None)
    position = next(from_that_instruction, None)
    if position is None:
        return None
    _, end_line, _, end_column = position
    if end_column is None:
        return None
    return end_line, end_column


def _running_call_among(on_the_line: list[ast.Call], frame: FrameType) -> ast.Call | None:
    """Return the one of a line's calls that the frame is running, where Python records no columns.

    `on_the_line` has the syntax nodes of those calls. The running one is recognized by its number of
    arguments, then by its order on the line, and last by its name.
    """
    counts = _argument_counts_on_the_line(frame)
    count = counts.get(frame.f_lasti)
    candidates = [call for call in on_the_line if _argument_count_of(call) == count]
    if not candidates:
        candidates = on_the_line

    offsets = [offset for offset in counts if counts[offset] == count]
    # The two lengths differ if a lambda or a comprehension, which has its own code, makes some of the calls.
    if offsets and len(offsets) == len(candidates):
        in_running_order = sorted(candidates, key=lambda call: (call.end_lineno, call.end_col_offset))
        return in_running_order[offsets.index(frame.f_lasti)]

    named_like_a_loader = [call for call in candidates if "loader" in call_names.name_of(call).lower()]
    likely = named_like_a_loader or candidates
    return likely[0] if len(likely) == 1 else None


def _argument_counts_on_the_line(frame: FrameType) -> dict[int, int | None]:
    """Return the number of arguments of each call instruction on the frame's current line, by its offset."""
    offsets_on_the_line: set[int] = set()
    for start, end, line in frame.f_code.co_lines():
        if line == frame.f_lineno:
            offsets_on_the_line.update(range(start, end))
    counts = {}
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.opname in _COUNTED_CALLS and instruction.offset in offsets_on_the_line:
            counts[instruction.offset] = instruction.arg
    return counts


def _argument_count_of(call: ast.Call) -> int | None:
    """Return the number of a call's arguments, or None if it unpacks `*args` or `**kwargs`."""
    unpacks_a_sequence = any(isinstance(argument, ast.Starred) for argument in call.args)
    if unpacks_a_sequence or _unpacked_mappings(call):
        return None
    return len(call.args) + len(call.keywords)


def _unpacked_mappings(call: ast.Call) -> list[ast.expr]:
    """Return the expressions that follow `**` among a call's arguments."""
    return [keyword.value for keyword in call.keywords if keyword.arg is None]


def _layers(dataset: Any) -> Iterator[type]:
    """Yield the dataset's class, and those of the datasets inside a Subset or the like, at any depth."""
    seen = set()
    while dataset is not None and id(dataset) not in seen:
        seen.add(id(dataset))
        yield type(dataset)
        dataset = getattr(dataset, "__dict__", {}).get("dataset")


def dataset_name(dataset: Any) -> str:
    """Return the class names of a dataset and of those that it wraps, such as "Subset/ImageFolder"."""
    outermost = itertools.islice(_layers(dataset), _LAYERS_IN_A_NAME)
    return "/".join(kind.__name__ for kind in outermost)


def _files_defining(dataset: Any) -> list[str]:
    """Return the user's files that define the dataset's class, or that of a dataset which it wraps."""
    files = []
    for kind in _layers(dataset):
        file = source.own_file_of(sys.modules.get(kind.__module__))
        if file:
            files.append(file)
    return files


def outside_our_wrapper(users_frames: list[FrameType]) -> list[FrameType]:
    """Return the frames from the user's own call outwards, if `apply` has wrapped that call.

    In `loader_settings.tuned(DataLoader)(...)`, the innermost frames are those of loader_settings.py. The
    frames of any other call are returned as they are. Both lists are innermost first.
    """
    outer = list(itertools.dropwhile(source.is_code_from_apply, users_frames))
    if not outer or len(outer) == len(users_frames):
        return users_frames
    call = call_at(outer[0])
    if call and call_names.wrappers_of(call):
        return outer
    return users_frames


def site_of(
    stack: list[FrameType],
    users_frames: list[FrameType],
    dataset: Any,
    framework: Framework,
    reader: SampleCodeReader,
) -> CallSite:
    """Describe the call in the user's code that is now building a loader.

    `loadertune apply` edits that call, and `loadertune exec` recognizes the loader by it. `stack` is from the
    moment when the loader took its dataset, and `users_frames` is the user's part of it. Both are innermost
    first. `framework` is the one whose code called the loader's constructor.
    """
    folder = reader.folder
    # The outermost frame is the trial process's own.
    users_frames = [frame for frame in users_frames if frame.f_back]
    users_frames = outside_our_wrapper(users_frames)
    if not users_frames:
        return CallSite("<unknown>:0", "", ())

    frame = users_frames[0]
    call = call_at(frame)
    inner_frames = stack[: stack.index(frame)]
    takes, positional = _accepted_arguments(inner_frames)
    prefix = ""
    frame_by_file = {caller.f_code.co_filename: caller for caller in users_frames}
    settings_calls = _settings_calls(framework, frame_by_file)
    if len(settings_calls) == 1:
        frame, call = settings_calls[0]
        prefix = framework.keyword_prefix
        takes = _TUNED
        positional = ()

    filename = frame.f_code.co_filename
    line = frame.f_lineno
    call_name = ""
    arguments: tuple[str, ...] = ()
    if call:
        line = call.lineno
        call_name = call_names.name_of(call)
        arguments = _tuned_arguments_in(call, prefix, positional)
    callers = [_place(caller.f_code.co_filename, caller.f_lineno, folder) for caller in users_frames]
    site = CallSite(
        _place(filename, line, folder),
        call_name,
        arguments,
        dataset=dataset_name(dataset),
        sources=_digests_of([*frame_by_file, *_files_defining(dataset)], folder),
        callers=tuple(callers),
        checked=reader.read(dataset, _collate_fn_given(inner_frames)),
    )

    is_in_a_constructor = any(inner.f_code.co_name == "__init__" for inner in inner_frames)
    if call is None or not is_in_a_constructor:
        return site  # The loader is a copy, and we did not see the call that built the original.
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
        was_wrapped=bool(call_names.wrappers_of(call)),
    )


def _settings_calls(
    framework: Framework, frame_by_file: dict[str, FrameType]
) -> list[tuple[FrameType, ast.Call]]:
    """Return the calls in these files that pass loader settings to the framework, each with its file's frame.

    Some frameworks build their loaders themselves, from an object of settings that the user makes. The call
    that makes this object is then the one to edit.
    """
    if not framework.keyword_prefix:
        return []
    found = []
    for filename, frame in frame_by_file.items():
        for call in calls_in(filename):
            if call_names.name_of(call).endswith(framework.call):
                found.append((frame, call))
    return found


def _place(filename: str, line: int, folder: str) -> str:
    """Return a place such as "train.py:12", whose path is relative to `folder` if it is inside it."""
    return f"{source.shortened(filename, folder)}:{line}"


def _digests_of(paths: list[str], folder: str) -> tuple[tuple[str, str], ...]:
    """Return the shortened path and the hash of each distinct file, in the order given."""
    digests = []
    for path in dict.fromkeys(paths):
        digests.append((source.shortened(path, folder), call_names.digest_of(path)))
    return tuple(digests)


def as_it_is_checked(site: CallSite, loader: Loader, reader: SampleCodeReader) -> CallSite:
    """Return the record of a loader's call, updated with the classes and functions that it now loads with.

    The script may have set a transform between building the loader and the start of the trials. The answer is
    later applied only to loaders whose code was checked, so the record must include it.
    """
    now = reader.read(loader.dataset, loader.collate_fn)
    if site.checked is None or now is None:
        return site
    checked = site.checked.joined(replace(now, makeups=()))
    return replace(site, checked=checked)


def _collate_fn_given(inner_frames: list[FrameType]) -> Any:
    """Return the `collate_fn` argument of the running constructor, which has not stored it yet."""
    for frame in inner_frames:
        if frame.f_code.co_name == "__init__":
            return frame.f_locals.get("collate_fn")
    return None


def _tuned_arguments_in(call: ast.Call, prefix: str, positional: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names of the tunable keywords that a call already gives, and of its `**` arguments.

    `positional` names the positional parameters of the function that is called.
    """
    given_by_position = positional[: len(call.args)]
    given = [name for name in given_by_position if name in _TUNED]
    tuned_keywords = [prefix + name for name in _TUNED]
    for keyword in call.keywords:
        if keyword.arg and keyword.arg in tuned_keywords:
            given.append(keyword.arg)
    for mapping in _unpacked_mappings(call):
        name = getattr(mapping, "id", "...")
        given.append(f"**{name}")
    return tuple(given)


def _accepted_arguments(inner_frames: list[FrameType]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the keywords that would reach the loader from the user's call, and its positional parameters.

    The user may call a subclass or a library's helper, which need not pass every keyword on to DataLoader.
    `inner_frames` are the frames between the loader's constructor and that call, innermost first.
    """
    chain = list(itertools.dropwhile(lambda frame: frame.f_code.co_name != "__init__", inner_frames))
    if not chain:
        return (), ()
    arrived = chain[0].f_locals
    keywords = [name for name in _EDITABLE if name in arrived]
    for frame in chain[1:]:
        keywords = [name for name in keywords if _passes_on(frame, name, arrived[name])]
    return tuple(keywords), _positional_parameters(chain)


def _positional_parameters(chain: list[FrameType]) -> tuple[str, ...]:
    """Return the positional parameters of the outermost function that takes no `*args`, without `self`.

    `chain` has the frames from the loader's constructor out to the function that the user called. The result
    says which parameter each of the user's positional arguments sets.
    """
    for frame in reversed(chain):
        code = frame.f_code
        if code.co_flags & inspect.CO_VARARGS:
            continue
        names = code.co_varnames[: code.co_argcount]
        is_a_method = code.co_name == "__init__" or names[:1] in (("self",), ("cls",))
        return names[1:] if is_a_method else names
    return ()


def _passes_on(frame: FrameType, name: str, arrived: object) -> bool:
    """Return True if the function in this frame forwards its keyword `name` to the call that it is making.

    `arrived` is the value that the loader's constructor has received for that keyword.
    """
    parameters = inspect.getargvalues(frame)
    call = call_at(frame)
    if call is None:
        return False
    explicit = [keyword.value for keyword in call.keywords if keyword.arg == name]
    mappings = _unpacked_mappings(call)

    if name not in parameters.args:
        # The function can only take the keyword in its own `**kwargs`, so it must unpack those again.
        unpacks_its_kwargs = any(getattr(mapping, "id", "") == parameters.keywords for mapping in mappings)
        return unpacks_its_kwargs and not explicit

    expressions = explicit or call.args
    may_be_in_a_mapping = bool(mappings) and not explicit
    if name in _PASSED_ON:
        is_unchanged = parameters.locals.get(name) is arrived
        is_named = any(getattr(expression, "id", None) == name for expression in expressions)
        return is_unchanged and (is_named or may_be_in_a_mapping)
    for expression in expressions:
        if any(getattr(node, "id", None) == name for node in ast.walk(expression)):
            return True
    return may_be_in_a_mapping
