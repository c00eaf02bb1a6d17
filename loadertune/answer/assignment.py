"""Writes an answer's keywords as the dict `loader_kwargs`, and the comment that says how to use it.

The user deletes the arguments that the comment names, and passes the dict in their place.
"""

import textwrap

from loadertune.answer.keywords import Answer, literal
from loadertune.answer.set_up import INDENT, WIDTH
from loadertune.results import PICKLING, Settings
from loadertune.units import listed

_PERSISTENCE_WARNING = "  # they miss later changes to the dataset"


def plain_keywords(answer: Answer) -> dict[str, int | bool | str]:
    """Returns the usual keywords, changed or not, in the form that the user's framework takes."""
    keywords = answer.settings.keywords
    if answer.workload.pins_untimed:
        keywords["pin_memory"] = True  # This is the user's own value.
    prefix = answer.framework.keyword_prefix
    return {prefix + name: value for name, value in keywords.items() if answer.workload.accepts(name)}


def _entries(answer: Answer) -> dict[str, str]:
    """Returns the dict's keys, with their values as Python source."""
    entries = {key: literal(value) for key, value in plain_keywords(answer).items()}
    if answer.init_worker:
        entries["worker_init_fn"] = answer.init_worker
    # The call has torch's defaults once the user's arguments are gone.
    for name, value in answer.changes_from(Settings()).items():
        entries[answer.framework.keyword_prefix + name] = literal(value)
    return entries


def assignment(answer: Answer, entries: dict[str, str] | None = None) -> str:
    """Returns the statement that defines the dict, on one line if it fits. `entries` replace its own."""
    workload = answer.workload
    # Persistence is known to be harmless if we have watched the script, or if the user has it already.
    may_warn = workload.site is None and not workload.baseline.persistent_workers
    pairs = []
    for key, value in (entries or _entries(answer)).items():
        pair = f'"{key}": {value},'
        if may_warn and key.endswith("persistent_workers") and answer.settings.persistent_workers:
            pair += _PERSISTENCE_WARNING
        pairs.append(pair)
    name = answer.names.loader_kwargs
    inside = " ".join(pairs).removesuffix(",")
    one_line = f"{name} = {{{inside}}}"
    if len(one_line) <= WIDTH - len(INDENT):
        return one_line
    lines = [f"{name} = {{", *(INDENT + pair for pair in pairs), "}"]
    return "\n".join(lines)


def replaced_arguments(alternatives: list[Answer]) -> list[str]:
    """Returns the arguments that the user must delete from the call, whichever of these answers it gets."""
    names: list[str] = []
    for answer in alternatives:
        names += _entries(answer)
    first = alternatives[0]
    for workload in first.workloads:
        if workload.baseline.num_workers > 0:
            # A prefetch_factor may have been given even if it is the default.
            given = workload.baseline.but(prefetch_factor=1)
            names += plain_keywords(Answer(given, (workload,)))
    return list(dict.fromkeys(names))


def instructions(alternatives: list[Answer]) -> str:
    """Returns the comment that says what the reader must do. A snippet may hold one answer a platform."""
    first = alternatives[0]
    workload = first.workload
    names = first.names
    replaced = replaced_arguments(alternatives)
    arguments = f"..., **{names.loader_kwargs}"
    if any(answer.wrap_dataset for answer in alternatives):
        arguments = f"{names.wrap_dataset}(dataset), {arguments}"
    text = f"Use as {first.framework.call}({arguments}), in place of your {listed(replaced)}."
    if "worker_init_fn" not in replaced:
        if workload.has_worker_init and workload.accepts_code:
            text += " Keep your worker_init_fn."
    elif workload.worker_init and not names.init_worker.endswith("init_worker"):
        # The user's function looks like an earlier answer, which they might paste this one over.
        _, own_function = workload.worker_init.split(":")
        text += f" Keep the code of your {own_function}, which {names.init_worker} calls."
    lines = textwrap.wrap(text, WIDTH - len("# "))
    return _as_a_comment(lines, alternatives)


def instructions_for_a_guard(answer: Answer) -> str:
    """Returns the comment for an answer that comes as a function around the call."""
    name = answer.workload.site.call if answer.workload.site else ""
    call = name if name.isidentifier() else answer.framework.call
    text = f"Use as {answer.names.tuned}({call})(...), and keep your arguments."
    return _as_a_comment(textwrap.wrap(text, WIDTH - len("# ")), [answer])


def _as_a_comment(lines: list[str], alternatives: list[Answer]) -> str:
    workload = alternatives[0].workload
    unpickles = any(answer.settings.multiprocessing_context in PICKLING for answer in alternatives)
    if unpickles and not workload.interactive:
        lines.append('Paste at the top level, and train under `if __name__ == "__main__":`.')
    return "\n".join(f"# {line}" for line in lines)
