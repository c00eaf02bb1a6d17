"""Decides how one call takes its answer, with the least change.

There are three kinds of edit. The gentlest leaves the worker count to the script's own flag, and adds what
that flag cannot say. The next writes the keywords into the call. Where they would not reach the DataLoader
from there, the last wraps the call in a function that puts them into the loader as it is built.
"""

import ast
from dataclasses import dataclass

from loadertune.answer.apply.call import Call
from loadertune.answer.calls import CallAnswer
from loadertune.answer.keywords import WITHOUT_WORKERS, Value, literal
from loadertune.answer.set_up import CHAIN, INDENT
from loadertune.errors import LoadertuneError
from loadertune.remedies.code import Code, printed_code


@dataclass(frozen=True)
class Edit:
    answer: CallAnswer
    call: Call
    keywords: dict[str, str]  # The values are source text.
    is_direct: bool  # True if the call's arguments reach the loader. If they do not, the call is wrapped.

    @property
    def needs_the_module(self) -> bool:
        return bool(self.answer.codes) or not self.is_direct

    @property
    def names_the_module(self) -> bool:
        """False if the module is imported only for what its top level does."""
        return bool(self.answer.init_worker or self.answer.wrap_dataset) or not self.is_direct

    @property
    def overridden(self) -> str | None:
        """Names the expression that chose the worker count, if this edit replaces it."""
        count = self.call.value_of("num_workers")
        if count is None or isinstance(count, ast.Constant) or "num_workers" not in self.keywords:
            return None
        return f"`{ast.unparse(count)}` at {self.answer.site.place}"

    @property
    def helpers(self) -> list[Code]:
        """The code that the module needs for this edit, besides the answer's own."""
        if not self.is_direct:
            return [printed_code(__package__), Code(top_level=_wrapper_of_the_call(self.answer))]
        if self.answer.init_worker and self.answer.workload.has_worker_init:
            return [CHAIN]
        return []

    def make(self, module: str) -> None:
        """Changes the call. `module` is the name under which the answer's code is imported."""
        answer = self.answer
        call = self.call
        if not self.is_direct:
            call.pass_through(call.node.func, f"{module}.{answer.names.tuned}")
            return
        dataset = call.value_of("dataset")
        if answer.wrap_dataset and dataset:
            call.pass_through(dataset, f"{module}.{answer.wrap_dataset}")
        keywords = dict(self.keywords)
        if answer.init_worker:
            ours = f"{module}.{answer.init_worker}"
            theirs = call.value_of("worker_init_fn")
            if theirs and answer.workload.has_worker_init:
                call.pass_through(theirs, f"{module}.chained", f"{ours}, ")
            else:
                keywords["worker_init_fn"] = ours
        call.give(keywords)


def _wrapper_of_the_call(answer: CallAnswer) -> str:
    """Returns the source of the function that goes around a call which does not pass keywords on."""
    classes = set()
    for workload in answer.workloads:
        site = workload.site or answer.site
        outermost_class = site.dataset.partition("/")[0]
        if not outermost_class.isidentifier():
            raise LoadertuneError("This result is damaged: it names no dataset's class. Tune again.")
        classes.add(outermost_class)
    quoted_classes = ", ".join(literal(name) for name in sorted(classes))

    arguments = f"function, [{quoted_classes}], {answer.names.loader_kwargs}"
    if answer.init_worker:
        arguments += f", init={answer.init_worker}"
    if answer.wrap_dataset:
        arguments += f", wrap={answer.wrap_dataset}"

    lines = [f"{answer.names.loader_kwargs} = {{"]
    for name, value in answer.keywords.items():
        lines.append(f'{INDENT}"{name}": {literal(value)},')
    lines += [
        "}",
        "",
        "",
        f"def {answer.names.tuned}(function):",
        f"{INDENT}return building_with({arguments})",
    ]
    return "\n".join(lines)


def edit_beside_the_flags(answer: CallAnswer, call: Call) -> Edit | None:
    """Returns an edit that leaves the worker count to the script's flag, or None if there is none.

    The script must still work with any other count, including 0.
    """
    changes = answer.changes_from(*answer.settings_with_flags)
    if "num_workers" in changes or not _reaches_the_loader(answer, call, changes):
        return None
    texts = {}
    for name, value in changes.items():
        texts[name] = literal(value, call.file.quote)
        if name in WITHOUT_WORKERS and value != WITHOUT_WORKERS[name]:
            count = call.value_of("num_workers")
            if not isinstance(count, ast.Name | ast.Attribute | ast.Subscript):
                return None  # Any other expression may not be safe to evaluate twice.
            workers = call.file.text_of(count)
            if value is True:
                texts[name] = f"{workers} > 0"
            else:
                texts[name] += f" if {workers} else None"
    return Edit(answer, call, texts, is_direct=True)


def whole_edit(answer: CallAnswer, call: Call) -> Edit:
    """Returns an edit that gives the whole answer, whether or not the script is given its flags."""
    changes = answer.changes_from(*answer.present_settings, *answer.settings_with_flags)
    if "num_workers" in changes:
        for name in WITHOUT_WORKERS:
            if name in answer.keywords and _may_follow_the_count(name, answer, call):
                changes[name] = answer.keywords[name]
    texts = {name: literal(value, call.file.quote) for name, value in changes.items()}
    is_direct = _reaches_the_loader(answer, call, changes)
    framework = answer.framework
    if not is_direct and framework.has_settings_object:
        fields = ", ".join(f"{framework.keyword_prefix}{name}={text}" for name, text in texts.items())
        raise LoadertuneError(
            f"The loader takes its settings from a {framework.call} that is not written out in your code."
            f" Set {fields} where it is made, or train with `loadertune exec`."
        )
    return Edit(answer, call, texts, is_direct)


def _may_follow_the_count(name: str, answer: CallAnswer, call: Call) -> bool:
    """Returns True if this keyword's value may have been chosen for the old worker count."""
    if call.value_of(name):
        return True
    if call.has_a_spread and answer.settings.num_workers == 0:
        return True
    if name == "multiprocessing_context":
        return answer.workload.context_depends_on_count
    if name == "persistent_workers":
        # Another library's function or class often has a default of its own.
        has_torchs_parameters = "multiprocessing_context" in answer.site.positional
        return not has_torchs_parameters and not answer.site.prefix
    return False


def _reaches_the_loader(answer: CallAnswer, call: Call, keywords: dict[str, Value]) -> bool:
    """Returns True if these keywords and the answer's code can be written as arguments of the call."""
    to_wrap = []
    if answer.wrap_dataset:
        to_wrap.append("dataset")
    if answer.init_worker and answer.workload.has_worker_init:
        to_wrap.append("worker_init_fn")
    if not call.is_readable or not all(call.value_of(name) for name in to_wrap):
        return False
    to_pass = {*keywords, *to_wrap}
    if answer.init_worker:
        to_pass.add("worker_init_fn")
    sites = [workload.site or answer.site for workload in answer.workloads]
    return all(to_pass <= set(site.takes) for site in sites)
