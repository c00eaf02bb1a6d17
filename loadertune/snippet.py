"""Writes the snippet. Its only inputs are validated settings and names, never free text."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from loadertune import frameworks, remedies
from loadertune.model.code import Code
from loadertune.model.units import listed
from loadertune.remedies.guard import guard_for, unguarded
from loadertune.results import PICKLING, Choice, Result, Settings, Workload

WIDTH = 79
INDENT = "    "
_INIT, _WRAP = "init_worker", "wrap_dataset"
FILE_NAME = "loader_settings.py"
_DEFINES = re.compile("^(def |class |@)", re.MULTILINE)
_LONG = 40  # lines
_PERSISTENCE = "  # they miss later changes to the dataset"


def snippet_for(settings: Settings, workload: Workload) -> str:
    return _snippet({"loader_kwargs": (settings, workload)})


def is_long(snippet: str) -> bool:
    """Then it is meant to be saved as FILE_NAME, and not pasted."""
    return snippet.count("\n") > _LONG


def _snippet(answers: dict[str, tuple[Settings, Workload]]) -> str:
    codes, blocks = [], []
    for name, (settings, workload) in answers.items():
        codes += (own := codes_of(settings, workload))
        assignment = f"{instructions([settings], workload, name)}\n{assign(settings, workload, name)}"
        blocks += _prefixed([*_functions(own), assignment], name.removesuffix("loader_kwargs"))
    snippet = _join_blocks([*_shared_blocks(codes), *blocks])
    return f"# Save this as {FILE_NAME}, and import from it.\n" * is_long(snippet) + snippet


def module_for(codes: dict[str, list[Code]], helpers: list[Code]) -> str:
    """Only the definitions. Those of each key of `codes` have it as their prefix."""
    functions = [text for prefix, own in codes.items() for text in _prefixed(_functions(own), prefix)]
    shared = _shared_blocks([*(code for own in codes.values() for code in own), *helpers])
    return _join_blocks(['"""DataLoader set-up, as loadertune measured it."""', *shared, *functions])


def _prefixed(blocks: Iterable[str], prefix: str) -> list[str]:
    return [re.sub(f"{_INIT}|{_WRAP}", rf"{prefix}\g<0>", text) for text in blocks]


def variables_of(result: Result) -> list[str | None]:
    """The name that each of `other_loaders` takes its answer from, or None if it needs no change."""
    by_site = {result.workload.site: "loader_kwargs"}
    names: list[str | None] = []
    for other in result.other_loaders:
        site, is_changed = other.workload.site, other.recommendation.settings != other.baseline.settings
        if is_changed and site not in by_site:
            kind = "second" if other.workload.also_trains else "val"
            numbered = (f"{kind}{number}_loader_kwargs" for number in ("", *range(2, len(by_site) + 2)))
            by_site[site] = next(name for name in numbered if name not in by_site.values())
        names.append(by_site.get(site))
    return names


def with_whole_snippet(result: Result) -> Result:
    """The recommendation's snippet then also holds the answers for a script's other lines."""
    answers = {"loader_kwargs": result}
    for name, other in zip(variables_of(result), result.other_loaders, strict=True):
        answers.setdefault(name or "loader_kwargs", other)
    snippet = _snippet({name: (own.recommendation.settings, own.workload) for name, own in answers.items()})
    return replace(result, recommendation=replace(result.recommendation, snippet=snippet))


def choice_of(settings: Settings, workload: Workload, projected_seconds: float | None) -> Choice:
    kwargs, snippet = keywords_for(settings, workload), snippet_for(settings, workload)
    return Choice(settings, kwargs, snippet, projected_seconds)


def snippet_for_trials(settings: Settings, workload: Workload) -> str:
    """Trials build the DataLoader themselves, so they take its own keywords and not a framework's."""
    plain = unguarded(workload).but(framework=None, trainer_keywords=(), pins_untimed=False)
    return snippet_for(settings, plain)


def keywords_for(settings: Settings, workload: Workload) -> dict[str, int | bool | str]:
    """The plain keywords, in the form that the user's framework takes."""
    taken = workload.trainer_keywords
    prefix = frameworks.named(workload.framework).keyword_prefix
    keywords = settings.keywords | ({"pin_memory": True} if workload.pins_untimed else {})
    return {prefix + key: value for key, value in keywords.items() if not taken or key in taken}


def set_up_blocks(settings: Settings, workload: Workload) -> list[str]:
    """All that comes before `loader_kwargs`."""
    codes = codes_of(settings, workload)
    return [*_shared_blocks(codes), *_functions(codes)]


def _shared_blocks(codes: list[Code]) -> list[str]:
    return list(filter(None, [_import_block(codes), *dict.fromkeys(code.top_level for code in codes)]))


def _functions(codes: list[Code]) -> Iterator[str]:
    if in_worker := "".join(code.in_worker for code in codes):
        yield f"def {_INIT}(worker_id):\n{textwrap.indent(in_worker.rstrip(), INDENT)}"
    if wrappings := [code.wrapping for code in codes if code.wrapping]:
        body = "".join(code.guard for code in codes)
        body += "".join(f"dataset = {inner}\n" for inner in wrappings[:-1]) + f"return {wrappings[-1]}"
        yield f"def {_WRAP}(dataset):\n{textwrap.indent(body, INDENT)}"


def codes_of(settings: Settings, workload: Workload) -> list[Code]:
    """The remedies', and a call to whichever worker_init_fn theirs displaces."""
    own = (code for remedy in remedies.used_by(settings) for code in remedy.code(settings, workload))
    codes = [part for code in own for part in (*code.needs, code)]
    if any(remedy.flag and remedy.changes == "loading" for remedy in remedies.used_by(settings)):
        codes += guard_for(workload)
    if not any(code.in_worker for code in codes):
        return codes
    if workload.worker_init:
        # Imported in the function, so that the snippet can also be pasted into that very module.
        module, name = workload.worker_init.split(":")
        importing = Code(in_worker=f"from {module} import {name}\n\n")
        return [importing, *codes, Code(in_worker=f"{name}(worker_id)")]
    return [*codes, *filter(None, (f.worker_init(workload) for f in frameworks.FRAMEWORKS))]


def _join_blocks(blocks: list[str]) -> str:
    text = ""
    previous = ""
    for block in blocks:
        gap = "\n\n\n" if _DEFINES.match(block) or _DEFINES.search(previous) else "\n\n"
        text += (gap if text else "") + block
        previous = block
    return text + "\n"


def _import_block(codes: list[Code]) -> str:
    lines = sorted({line for code in codes for line in code.imports}, key=lambda s: (s.startswith("from"), s))
    standard = [line for line in lines if line.split()[1].split(".")[0] in sys.stdlib_module_names]
    groups = (standard, [line for line in lines if line not in standard])
    return "\n\n".join("\n".join(group) for group in groups if group)


def _arguments(settings: Settings, workload: Workload) -> dict[str, str]:
    keywords = keywords_for(settings, workload).items()
    arguments = {key: json.dumps(value) if isinstance(value, str) else repr(value) for key, value in keywords}
    if any(code.in_worker for code in codes_of(settings, workload)):
        arguments["worker_init_fn"] = _INIT
    if workload.own_timeout and not settings.num_workers:
        arguments["timeout"] = "0"  # torch rejects a timeout without workers
    return arguments


def assign(settings: Settings, workload: Workload, name: str = "loader_kwargs") -> str:
    pairs = [f'"{key}": {value},' for key, value in _arguments(settings, workload).items()]
    is_known = workload.site or workload.baseline.persistent_workers  # to be harmless
    pairs = [
        pair + _PERSISTENCE * (pair.endswith('persistent_workers": True,') and not is_known) for pair in pairs
    ]
    line = f"{name} = {{{' '.join(pairs).removesuffix(',')}}}"
    if len(line) <= WIDTH - len(INDENT):
        return line
    return f"{name} = {{\n" + "".join(f"{INDENT}{pair}\n" for pair in pairs) + "}"


def instructions(choices: list[Settings], workload: Workload, name: str = "loader_kwargs") -> str:
    """The comment that says what the reader must do."""
    replaced = {key: None for settings in choices for key in _arguments(settings, workload)}
    if workload.baseline.num_workers:
        # A prefetch_factor may have been given even if it is the default.
        replaced |= dict.fromkeys(keywords_for(workload.baseline.but(prefetch_factor=1), workload))
    call = frameworks.named(workload.framework).call
    dataset = f"{_WRAP}(dataset), " * any(map(remedies.wraps, choices))
    text = f"Use as {call}({dataset}..., **{name}), in place of your {listed(list(replaced))}."
    passes_own = workload.has_worker_init and not workload.trainer_keywords
    if passes_own and "worker_init_fn" not in replaced:
        text += " Keep your worker_init_fn."
    lines = textwrap.wrap(text, WIDTH - 2)
    unpickles = any(settings.multiprocessing_context in PICKLING for settings in choices)
    if unpickles and not workload.interactive:
        lines.append('Paste at the top level, and train under `if __name__ == "__main__":`.')
    return "\n".join(f"# {line}" for line in lines)
