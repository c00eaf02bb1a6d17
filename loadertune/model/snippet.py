"""Writes the snippet. Its only inputs are validated settings and names, never free text."""

import json
import sys
import textwrap
from dataclasses import replace

from loadertune.model.remedies import Code, code_of
from loadertune.model.settings import PICKLING, Settings
from loadertune.model.units import listed
from loadertune.model.workload import Workload

WIDTH = 79
INDENT = "    "
_LIGHTNINGS_SEEDING = """\
# Lightning seeds only workers that have no worker_init_fn.
if int(os.environ.get("PL_SEED_WORKERS", 0)):
    from {}.utilities.seed import pl_worker_init_function

    pl_worker_init_function(worker_id)"""


def snippet_for(settings: Settings, workload: Workload) -> str:
    code = codes_for(settings, workload)
    assignment = f"{instructions([settings], workload)}\n{assign(settings, workload, 'init_worker')}"
    return join_blocks(
        [
            import_block(code),
            *(c.top_level for c in code),
            init_function(code, workload, "init_worker"),
            assignment,
        ]
    )


def codes_for(settings: Settings, workload: Workload) -> list[Code]:
    codes = [code for remedy in settings.remedies for code in code_of(remedy, workload)]
    seeds = workload.lightning and not workload.worker_init and any(code.in_worker for code in codes)
    return [*codes, Code(("import os",))] if seeds else codes


def keywords_for(settings: Settings, workload: Workload) -> dict[str, int | bool | str]:
    """The plain keywords, in the form that the user's framework takes."""
    if fields := workload.trainer_keywords:
        return {f"dataloader_{key}": value for key, value in settings.keywords.items() if key in fields}
    return settings.keywords


def snippet_for_hosts(settings: Settings, workload: Workload) -> str:
    """A Trainer only passes its fields on to a DataLoader, and hosts do that themselves."""
    return snippet_for(settings, replace(workload, trainer_keywords=()))


def join_blocks(blocks: list[str]) -> str:
    text = ""
    previous = ""
    for block in filter(None, blocks):
        gap = "\n\n\n" if block.startswith("def ") or previous.startswith("def ") else "\n\n"
        text += (gap if text else "") + block
        previous = block
    return text + "\n"


def import_block(codes: list[Code]) -> str:
    lines = sorted({line for code in codes for line in code.imports}, key=lambda s: (s.startswith("from"), s))
    standard = [line for line in lines if line.split()[1].split(".")[0] in sys.stdlib_module_names]
    groups = (standard, [line for line in lines if line not in standard])
    return "\n\n".join("\n".join(group) for group in groups if group)


def init_function(codes: list[Code], workload: Workload, name: str) -> str:
    lines = [line for code in codes for line in code.in_worker]
    if not lines:
        return ""
    if workload.worker_init:
        # Imported here, so that the snippet can also be pasted into that very module.
        module, function = workload.worker_init.split(":")
        lines = [f"from {module} import {function}", "", *lines, f"{function}(worker_id)"]
    elif workload.lightning:
        lines += _LIGHTNINGS_SEEDING.format(workload.lightning).splitlines()
    return f"def {name}(worker_id):\n" + textwrap.indent("\n".join(lines), INDENT)


def _arguments(settings: Settings, workload: Workload, init_name: str) -> dict[str, str]:
    arguments = {
        key: json.dumps(value) if isinstance(value, str) else repr(value)
        for key, value in keywords_for(settings, workload).items()
    }
    if any(code.in_worker for code in codes_for(settings, workload)):
        arguments["worker_init_fn"] = init_name
    if workload.own_timeout and not settings.num_workers:
        arguments["timeout"] = "0"  # torch rejects a timeout without workers
    return arguments


def assign(settings: Settings, workload: Workload, init_name: str) -> str:
    pairs = [f'"{key}": {value}' for key, value in _arguments(settings, workload, init_name).items()]
    line = f"loader_kwargs = {{{', '.join(pairs)}}}"
    if len(line) <= WIDTH - len(INDENT):
        return line
    return "loader_kwargs = {\n" + "".join(f"{INDENT}{pair},\n" for pair in pairs) + "}"


def instructions(choices: list[Settings], workload: Workload) -> str:
    """The comment that says what the reader must do."""
    replaced = {key: None for settings in choices for key in _arguments(settings, workload, "")}
    if workload.baseline.num_workers:
        # A prefetch_factor may have been given even if it is the default.
        replaced |= dict.fromkeys(keywords_for(workload.baseline.but(prefetch_factor=1), workload))
    call = "TrainingArguments" if workload.trainer_keywords else "DataLoader"
    text = f"Use as {call}(..., **loader_kwargs), in place of your {listed(list(replaced))}."
    if workload.has_worker_init and "worker_init_fn" not in replaced and not workload.trainer_keywords:
        text += " Keep your worker_init_fn."
    lines = textwrap.wrap(text, WIDTH - 2)
    unpickles = any(settings.multiprocessing_context in PICKLING for settings in choices)
    if unpickles and not workload.interactive:
        lines.append('Paste at the top level, and train under `if __name__ == "__main__":`.')
    return "\n".join(f"# {line}" for line in lines)
