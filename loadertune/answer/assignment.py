"""Writes an answer's keywords as the dict `loader_kwargs`, and the comment that says how to use it.

The user deletes the arguments that the comment tells them to replace, and passes the dict in their place.
Every other argument of their call stays. That includes `pin_memory` if it could not be measured.
"""

import textwrap

from loadertune.answer.keywords import Answer, literal
from loadertune.answer.set_up import INDENT, WIDTH
from loadertune.results import PICKLING, Settings
from loadertune.units import listed

_PERSISTENCE_WARNING = "  # workers miss later dataset changes"
_MAIN_GUARD_ADVICE = 'Paste at the top level, and train under `if __name__ == "__main__":`.'


def plain_keywords(answer: Answer) -> dict[str, int | bool | str]:
    """Returns the tuned DataLoader keywords, changed or not, named as the user's framework names them.

    `pin_memory` is left out if it could not be measured, and so is any keyword that the user's call does not
    accept.
    """
    keywords = {}
    for name, value in answer.settings.keywords.items():
        if name == "pin_memory" and not answer.decides_pinning:
            continue
        if answer.workload.accepts(name):
            keywords[answer.framework.keyword_prefix + name] = value
    return keywords


def entries_of(answer: Answer) -> dict[str, str]:
    """Returns the entries of the `loader_kwargs` dict that the user pastes, with values as Python source."""
    entries = {key: literal(value) for key, value in plain_keywords(answer).items()}
    if answer.init_worker:
        entries["worker_init_fn"] = answer.init_worker
    # Once the user's arguments are gone, the call has torch's defaults. Any change from those is needed too.
    for name, value in answer.changes_from(Settings()).items():
        entries[answer.framework.keyword_prefix + name] = literal(value)
    return entries


def assignment(answer: Answer, entries: dict[str, str] | None = None) -> str:
    """Returns the statement that defines `loader_kwargs`, on one line if it fits.

    The dict has the given `entries`, or else the answer's usual ones.
    """
    if entries is None:
        entries = entries_of(answer)
    items = []
    for key, value in entries.items():
        item = f'"{key}": {value},'
        if key.endswith("persistent_workers") and _needs_the_persistence_warning(answer):
            item += _PERSISTENCE_WARNING
        items.append(item)

    name = answer.names.loader_kwargs
    between_braces = " ".join(items).removesuffix(",")
    one_line = f"{name} = {{{between_braces}}}"
    # The snippet of `compare` indents this statement once.
    if len(one_line) <= WIDTH - len(INDENT):
        return one_line
    indented_items = textwrap.indent("\n".join(items), INDENT)
    return f"{name} = {{\n{indented_items}\n}}"


def _needs_the_persistence_warning(answer: Answer) -> bool:
    """Returns True if the pasted code should warn that persistent workers miss changes to the dataset.

    No warning is needed if a whole script was tuned (it then has a `site`), since loadertune looked for such
    changes there. Nor is one needed if the user's workers persist already.
    """
    if not answer.settings.persistent_workers:
        return False
    return answer.workload.site is None and not answer.workload.baseline.persistent_workers


def replaced_arguments(alternatives: list[Answer]) -> list[str]:
    """Returns the arguments that the user must delete from their DataLoader call to pass `**loader_kwargs`.

    There are several `alternatives` if the pasted code has settings for each platform. The list covers all of
    them.
    """
    names: list[str] = []
    for answer in alternatives:
        names += entries_of(answer)
    for workload in alternatives[0].workloads:
        if workload.baseline.num_workers > 0:
            # The user's options for workers must go too, since torch refuses them without workers.
            # A prefetch_factor may have been given even if it is the default, so it is set to another value.
            users_settings = workload.baseline.but(prefetch_factor=1)
            names += plain_keywords(Answer(users_settings, (workload,)))
    return list(dict.fromkeys(names))


def instructions(alternatives: list[Answer]) -> str:
    """Returns the comment that says how to use `loader_kwargs`.

    There are several `alternatives` if the snippet has an answer for each platform.
    """
    return _as_a_comment(_how_to_use(alternatives), _advice_for_spawned_workers(alternatives))


def instructions_for_kept_settings(answer: Answer, is_the_only_call: bool) -> str:
    """Returns the comment above `loader_kwargs` when the best settings are those that the user has now.

    `is_the_only_call` is False if the printed code also has settings for a script's other DataLoader calls.
    """
    if answer.workload.own_settings is None:
        # The user gave only a dataset, so their call may have any arguments.
        text = f"Nothing needs changing if you use PyTorch's defaults. {_how_to_use([answer])}"
    elif is_the_only_call:
        text = "Nothing needs changing: your loader has these settings already."
    else:
        text = "Nothing needs changing in the first loader, which has these settings."
    return _as_a_comment(text)


def instructions_for_a_guard(answer: Answer) -> str:
    """Returns the comment that tells the user to wrap their call, as in `tuned(DataLoader)(...)`.

    That form is printed where `**loader_kwargs` is not safe, as when the same call may also load data that
    was not checked.
    """
    call = answer.framework.call
    site = answer.workload.site
    if site is not None and site.call.isidentifier():
        call = site.call
    text = f"Use as {answer.names.tuned}({call})(...), and keep your arguments."
    return _as_a_comment(text, _advice_for_spawned_workers([answer]))


def _how_to_use(alternatives: list[Answer]) -> str:
    """Returns the sentences that say which arguments `loader_kwargs` replaces, and which must stay."""
    first = alternatives[0]
    workload = first.workload
    names = first.names
    replaced = replaced_arguments(alternatives)
    arguments = f"..., **{names.loader_kwargs}"
    if any(answer.wrap_dataset for answer in alternatives):
        arguments = f"{names.wrap_dataset}(dataset), {arguments}"
    text = f"Use as {first.framework.call}({arguments}), in place of your {listed(replaced)}."

    pin_memory = f"{first.framework.keyword_prefix}pin_memory"
    if workload.pins_untimed and pin_memory not in replaced:
        text += f" Keep your {pin_memory}, which could not be measured."
    if "worker_init_fn" not in replaced:
        if workload.has_worker_init and workload.accepts_code:
            text += " Keep your worker_init_fn."
    elif workload.worker_init and not names.init_worker.endswith("init_worker"):
        # Our function has a number, so the user's looks like an earlier answer. They might paste over it.
        _, own_function = workload.worker_init.split(":")
        text += f" Keep the code of your {own_function}, which {names.init_worker} calls."
    has_workers = any(answer.settings.num_workers > 0 for answer in alternatives)
    if first.framework.has_settings_object and has_workers:
        text += " These fields also reach any unchecked dataset that you give to predict() or evaluate()."
    return text


def _advice_for_spawned_workers(alternatives: list[Answer]) -> str:
    """Returns advice to use `if __name__ == "__main__":` if workers will import the script, or else "".

    Workers do that under spawn and forkserver. A notebook gets no such advice.
    """
    if alternatives[0].workload.interactive:
        return ""
    if any(answer.settings.multiprocessing_context in PICKLING for answer in alternatives):
        return _MAIN_GUARD_ADVICE
    return ""


def _as_a_comment(*paragraphs: str) -> str:
    """Returns the paragraphs as a comment, in which each begins a new line."""
    lines = []
    for paragraph in paragraphs:
        lines += textwrap.wrap(paragraph, WIDTH, initial_indent="# ", subsequent_indent="# ")
    return "\n".join(lines)
