"""Decides how one call takes its answer, with the least change.

There are three kinds of edit. The gentlest leaves the worker count to the script's own flag, and adds what
that flag cannot say. The next writes the keywords into the call. The last wraps the call in a function that
puts them into the loader as it is built. That is for a call which may build other loaders too, and for one
from which keywords would not reach the DataLoader.
"""

import ast
from dataclasses import dataclass

from loadertune.answer import call_names
from loadertune.answer.apply.call import Call
from loadertune.answer.assignment import assignment
from loadertune.answer.calls import CallAnswer
from loadertune.answer.keywords import WITHOUT_WORKERS, Value, literal
from loadertune.answer.reach import guard
from loadertune.answer.set_up import CHAIN
from loadertune.errors import LoadertuneError
from loadertune.remedies.code import Code


@dataclass(frozen=True)
class Edit:
    """The change to one call, and the code that it needs in the module beside the edited file."""

    answer: CallAnswer
    call: Call
    keywords: dict[str, str]  # These are to be written into the call. Their values are source text.
    is_direct: bool  # True if the call's arguments reach the loader. If they do not, the call is wrapped.

    @property
    def needs_the_module(self) -> bool:
        """True if the edit is more than keywords, so the file must import the answer's code."""
        return bool(self.answer.codes) or not self.is_direct

    @property
    def names_the_module(self) -> bool:
        """True if the edited call uses the module. Otherwise it is imported only to run its top level."""
        return bool(self.answer.init_worker or self.answer.wrap_dataset) or not self.is_direct

    @property
    def overridden(self) -> str | None:
        """The expression that chose the worker count and its place, or None unless this edit replaces it."""
        count = self.call.value_of("num_workers")
        if count is None or isinstance(count, ast.Constant) or "num_workers" not in self.keywords:
            return None
        return f"`{ast.unparse(count)}` at {self.answer.site.place}"

    @property
    def helpers(self) -> list[Code]:
        """The code that the module needs for this edit, besides the answer's own."""
        if not self.is_direct:
            return guard.helpers_of(self.answer, chains=bool(self.answer.init_worker))
        if self.answer.init_worker and _own_init_of(self.answer, self.call):
            return [CHAIN]
        return []

    @property
    def blocks(self) -> list[str]:
        """The definitions that the module needs for this call alone, besides the answer's functions."""
        if self.is_direct:
            return []
        keywords = assignment(self.answer, guard.keywords_of(self.answer))
        return [keywords, guard.definition_of(self.answer, chains=bool(self.answer.init_worker))]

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
            theirs = _own_init_of(answer, call)
            if theirs:
                call.pass_through(theirs, f"{module}.chained", f"{ours}, ")
            else:
                keywords["worker_init_fn"] = ours
        call.give(keywords)


def _own_init_of(answer: CallAnswer, call: Call) -> ast.expr | None:
    """Returns the expression for the user's worker_init_fn in the call, or None if there is none to keep.

    An expression counts even if its value was None in the tuning. A function that `apply` has put there
    since the tuning is not the user's.
    """
    given = call.value_of("worker_init_fn")
    if given is None or isinstance(given, ast.Constant):
        return None
    if call_names.names_our_function(given) and not call_names.is_as_tuned(call.node, answer.site):
        return None
    return given


def edit_beside_the_flags(answer: CallAnswer, call: Call) -> Edit | None:
    """Returns an edit that leaves the worker count to the script's flag, or None if that is not possible.

    The script must still work with any other count, including 0. So a keyword that needs workers is made to
    depend on the count, as in `persistent_workers=args.workers > 0`.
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
    if guard.may_build_others(answer):
        return False
    if not call.is_readable:
        return False
    to_pass = set(keywords)
    if answer.wrap_dataset:
        if call.value_of("dataset") is None:
            return False
        to_pass.add("dataset")
    if answer.init_worker:
        if _may_hide_a_worker_init_fn(answer, call):
            return False
        to_pass.add("worker_init_fn")
    return all(to_pass.issubset(site.takes) for site in guard.sites_of(answer))


def _may_hide_a_worker_init_fn(answer: CallAnswer, call: Call) -> bool:
    """Returns True if the loader may have a worker_init_fn that is not written in the call.

    Such a function comes from `**kwargs`, a partial or a subclass. Passing ours would replace it.
    """
    given = call.value_of("worker_init_fn")
    if guard.may_lose_their_init(answer):
        return given is None or not answer.site.takes_keywords
    shows_a_function = given is not None and not isinstance(given, ast.Constant)
    return not shows_a_function and any(workload.has_worker_init for workload in answer.workloads)
