"""Decides how one call takes its answer, with the least change."""

import ast
from dataclasses import dataclass

from loadertune import frameworks, snippet
from loadertune.errors import LoadertuneError
from loadertune.model.code import Code, printed_code
from loadertune.results import Settings
from loadertune.results.settings import DEFAULT_PREFETCH
from loadertune.script.answers import CHAIN, NEED_WORKERS, Answer, Value, keywords_of
from loadertune.script.applying.call import Call


def differences(answer: Answer, starts: list[Settings]) -> dict[str, Value]:
    """The keywords that a call needs, if its loaders now get these settings."""
    default_context = answer.workload.default_context_of(answer.settings)
    unsaid = {"multiprocessing_context": default_context, "prefetch_factor": DEFAULT_PREFETCH}
    now = [
        keywords_of(start) | (unsaid if answer.settings.num_workers and not start.num_workers else {})
        for start in starts
    ]
    return {name: v for name, v in answer.keywords.items() if any(own.get(name) != v for own in now)}


def with_flags(answer: Answer) -> list[Settings]:
    return [(loader.shortcut or loader.baseline).settings for loader in answer.loaders]


def flags_are_enough(answer: Answer) -> bool:
    return not answer.settings.remedies and not differences(answer, with_flags(answer))


@dataclass(frozen=True)
class Edit:
    answer: Answer
    call: Call
    keywords: dict[str, str]  # as source text
    is_direct: bool  # its arguments reach the loader. If not, the call is wrapped

    @property
    def needs_the_module(self) -> bool:
        return bool(self.answer.codes) or not self.is_direct

    @property
    def overridden(self) -> str | None:
        count = self.call.value_of("num_workers")
        if count is None or isinstance(count, ast.Constant) or "num_workers" not in self.keywords:
            return None
        return f"`{ast.unparse(count)}` at {self.answer.site.place}"

    @property
    def helpers(self) -> list[Code]:
        answer = self.answer
        if self.is_direct:
            return [CHAIN] * bool(answer.init_worker and answer.workload.has_worker_init)
        names = {(loader.workload.site or answer.site).dataset.partition("/")[0] for loader in answer.loaders}
        if not all(name.isidentifier() for name in names):
            raise LoadertuneError("This result is damaged: it names no dataset's class. Tune again.")
        quoted = ", ".join(f'"{name}"' for name in sorted(names))
        pairs = "".join(f'    "{name}": {literal(v)},\n' for name, v in answer.keywords.items())
        code = {"init": answer.init_worker, "wrap": answer.wrap_dataset}
        more = "".join(f", {name}={function}" for name, function in code.items() if function)
        own = (
            f"{answer.prefix}loader_kwargs = {{\n{pairs}}}\n\n\ndef {answer.prefix}tuned(function):\n"
            f"{snippet.INDENT}return building_with(function, [{quoted}], {answer.prefix}loader_kwargs{more})"
        )
        return [printed_code("loadertune.script.applying"), Code(top_level=own)]

    def make(self, module: str) -> None:
        answer, call, keywords = self.answer, self.call, dict(self.keywords)
        if not self.is_direct:
            call.pass_through(call.node.func, f"{module}.{answer.prefix}tuned")
            return
        if answer.wrap_dataset and (dataset := call.value_of("dataset")):
            call.pass_through(dataset, f"{module}.{answer.wrap_dataset}")
        if answer.init_worker:
            ours, theirs = f"{module}.{answer.init_worker}", call.value_of("worker_init_fn")
            if theirs and answer.workload.has_worker_init:
                call.pass_through(theirs, f"{module}.chained", f"{ours}, ")
            else:
                keywords["worker_init_fn"] = ours
        call.give(keywords)


def literal(value: Value, quote: str = '"') -> str:
    return f"{quote}{value}{quote}" if isinstance(value, str) else repr(value)


def edit_beside_the_flags(answer: Answer, call: Call) -> Edit | None:
    """For a script that will be given its own flag for the worker count. Any other count must still work."""
    needed = differences(answer, with_flags(answer))
    if "num_workers" in needed or not _reaches(answer, call, needed):
        return None
    texts = {name: literal(value, call.file.quote) for name, value in needed.items()}
    for name in (name for name, alone in NEED_WORKERS.items() if needed.get(name, alone) != alone):
        count = call.value_of("num_workers")
        if not isinstance(count, ast.Name | ast.Attribute | ast.Subscript):
            return None
        workers = call.file.text_of(count)
        texts[name] = f"{workers} > 0" if needed[name] is True else f"{texts[name]} if {workers} else None"
    return Edit(answer, call, texts, is_direct=True)


def whole_edit(answer: Answer, call: Call, starts: list[Settings]) -> Edit:
    needed = differences(answer, starts)
    if "num_workers" in needed:  # the code may have chosen these for the old count
        hidden = list(NEED_WORKERS) if call.has_a_spread and not answer.settings.num_workers else []
        is_torchs = "multiprocessing_context" in answer.site.positional or answer.site.prefix
        hidden += [] if is_torchs else ["persistent_workers"]
        hidden += ["multiprocessing_context"] * answer.workload.forks_several
        stated = (name for name in NEED_WORKERS if name in hidden or call.value_of(name))
        needed |= {name: answer.keywords[name] for name in stated if name in answer.keywords}
    texts = {name: literal(value, call.file.quote) for name, value in needed.items()}
    is_direct = _reaches(answer, call, needed)
    framework = frameworks.named(answer.workload.framework)
    if not is_direct and framework.keyword_prefix:
        fields = ", ".join(f"{framework.keyword_prefix}{name}={text}" for name, text in texts.items())
        raise LoadertuneError(
            f"The loader takes its settings from a {framework.call} that is not written out in your code."
            f" Set {fields} where it is made, or train with `loadertune exec`."
        )
    return Edit(answer, call, texts, is_direct)


def _reaches(answer: Answer, call: Call, keywords: dict[str, Value]) -> bool:
    has_own_init = answer.workload.has_worker_init
    to_find = ["dataset"] * bool(answer.wrap_dataset)
    to_find += ["worker_init_fn"] * bool(answer.init_worker and has_own_init)
    to_pass = {*keywords, *to_find, *["worker_init_fn"] * bool(answer.init_worker)}
    sites = [loader.workload.site or answer.site for loader in answer.loaders]
    return (
        call.is_readable and all(map(call.value_of, to_find)) and all(to_pass <= set(s.takes) for s in sites)
    )
