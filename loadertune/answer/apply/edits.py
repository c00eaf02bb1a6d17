"""Decides how one call takes its answer, with the least change.

There are four kinds of edit. The gentlest leaves the worker count to the script's own flag, and adds what
that flag cannot say. The next writes the keywords into the call. The third puts them under a test of the
dataset's class, which class_test.py writes. The last wraps the call in a function that puts them into the
loader as it is built. That is for a call whose other loaders no such test tells apart, and for one from which
keywords would not reach the DataLoader.
"""

import ast
from dataclasses import dataclass

from loadertune.answer import call_names
from loadertune.answer.apply.call import Call
from loadertune.answer.apply.class_test import ClassTest, class_test_for
from loadertune.answer.apply.project import Project
from loadertune.answer.assignment import assignment
from loadertune.answer.calls import CallAnswer
from loadertune.answer.keywords import WITHOUT_WORKERS, Value, literal
from loadertune.answer.reach import guard
from loadertune.answer.set_up import CHAIN
from loadertune.errors import LoadertuneError
from loadertune.remedies.code import Code
from loadertune.results import Settings


@dataclass(frozen=True)
class Edit:
    """The change to one call, and the code that it needs in the module beside the edited file."""

    answer: CallAnswer
    call: Call
    keywords: dict[str, str]  # These are to be written into the call. Their values are source text.
    is_direct: bool  # True if the call's arguments reach the loader. If they do not, the call is wrapped.
    class_test: ClassTest | None = None  # A direct edit has this if only some datasets get the keywords.
    replaces_a_wrapper: bool = False  # True if an earlier answer's wrapper is taken off the call.

    @property
    def needs_the_module(self) -> bool:
        """True if the edit needs extra code or wraps the call, so the file must import a generated module."""
        return bool(self.answer.codes) or not self.is_direct

    @property
    def names_the_module(self) -> bool:
        """True if the edited call uses the generated module. If not, only its top level has to run."""
        return bool(self.answer.init_worker or self.answer.wrap_dataset) or not self.is_direct

    @property
    def remarks(self) -> list[str]:
        """The sentences that tell the user why this edit is more than keywords, and what it overrides.

        An edit that is not `is_direct` wraps the call as `tuned(DataLoader)(...)`. One with a `class_test`
        puts the keywords under an `if` on the dataset's class.
        """
        remarks = []
        if self.class_test or not self.is_direct:
            remarks.append(guard.reason_for(self.answer))
        count = self.call.value_of("num_workers")
        sets_the_count = "num_workers" in self.keywords or not self.is_direct
        if sets_the_count and count is not None and not isinstance(count, ast.Constant):
            if self.class_test or (not self.is_direct and guard.checks_each_loader(self.answer)):
                remarks.append(f"`{ast.unparse(count)}` now sets the worker count only for unchecked data.")
            else:
                remarks.append(f"`{ast.unparse(count)}` no longer sets the worker count.")
        if self.replaces_a_wrapper:
            earlier = ast.unparse(call_names.wrappers_of(self.call.node)[-1].func)
            remarks.append(f"This replaces `{earlier}`, whose module you can delete once nothing uses it.")
        return remarks

    @property
    def helpers(self) -> list[Code]:
        """The helper functions that the generated module needs for this edit.

        They are those that `tuned(DataLoader)(...)` calls, if the call is wrapped (not `is_direct`).
        Otherwise there is at most `chained`, which runs the user's worker_init_fn after the answer's.
        """
        if not self.is_direct:
            return guard.helpers_of(self.answer, chains=bool(self.answer.init_worker))
        if self.answer.init_worker and _own_init_of(self.answer, self.call):
            return [CHAIN]
        return []

    @property
    def blocks(self) -> list[str]:
        """The source of `loader_kwargs` and `tuned`, if the call is to become `tuned(DataLoader)(...)`.

        They go into the generated module. An edit that writes into the call's arguments (`is_direct`) has
        none.
        """
        if self.is_direct:
            return []
        entries = guard.keywords_of(self.answer)
        for name in _idle_keywords(self.answer, self.call, self.call.has_a_spread):
            entries.pop(name, None)
        keywords = assignment(self.answer, entries)
        return [keywords, guard.definition_of(self.answer, chains=bool(self.answer.init_worker))]

    def make(self, module: str) -> None:
        """Edits the user's call in memory. `module` is the name under which the generated code is imported.

        If its arguments cannot carry the answer (not `is_direct`), the call becomes `tuned(DataLoader)(...)`.
        With a `class_test`, the keywords go under an `if` on the dataset's class. Otherwise they go into the
        call itself.
        """
        answer = self.answer
        call = self.call
        if not self.is_direct:
            call.wrap_the_callee(f"{module}.{answer.names.tuned}", self.replaces_a_wrapper)
            return
        if self.class_test:
            self.class_test.write(self.keywords)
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


def whole_edit(answer: CallAnswer, call: Call, project: Project) -> Edit:
    """Returns an edit that gives a DataLoader call all its tuned settings, without relying on any flag.

    The keywords go under an `if` on the dataset's class if that keeps them from unchecked datasets. Otherwise
    they go into the call, or, where they cannot, the call is wrapped as `tuned(DataLoader)(...)`. It raises
    if that would be needed for a framework's object that holds loader settings.
    """
    class_test = None
    if guard.goes_by_class(answer):
        class_test = class_test_for(answer, call, project.alternatives_of(answer))
    changes = _changes_for(answer, call, class_test)
    texts = {name: literal(value, call.file.quote) for name, value in changes.items()}
    if class_test and class_test.can_carry(texts) and set(texts).issubset(answer.site.takes):
        return Edit(answer, call, texts, is_direct=True, class_test=class_test)

    is_direct = _reaches_the_loader(answer, call, changes)
    framework = answer.framework
    if not is_direct and framework.has_settings_object:
        fields = ", ".join(f"{framework.keyword_prefix}{name}={text}" for name, text in texts.items())
        raise LoadertuneError(
            f"The loader takes its settings from a {framework.call} that is not written out in your code."
            f" Set {fields} where it is made, or train with `loadertune exec`."
        )
    return Edit(answer, call, texts, is_direct, replaces_a_wrapper=project.has_a_spare_wrapper(answer, call))


def _changes_for(answer: CallAnswer, call: Call, class_test: ClassTest | None) -> dict[str, Value]:
    """Returns the keywords to write into a DataLoader call, so that it has the tuned settings.

    They must hold whether or not the script is given its own flags, such as `--workers 4`. `class_test` is
    the `if` on the dataset's class under which they would go, if any. A `**` argument may hide keywords,
    unless an earlier `apply` wrote it for that `if`.
    """
    hides_keywords = call.has_a_spread
    written_earlier = {}
    if class_test and class_test.has_the_only_spread:
        hides_keywords = False
        written_earlier = class_test.earlier_keywords

    changes = answer.changes_from(*answer.present_settings, *answer.settings_with_flags)
    if _needs_workers(changes) and _count_may_vary(call, hides_keywords) and "num_workers" in answer.keywords:
        # Torch would refuse these keywords in a run whose count is 0, so the count is fixed with them.
        changes = {"num_workers": answer.keywords["num_workers"], **changes}
    if "num_workers" in changes:
        for name in WITHOUT_WORKERS:
            if name in answer.keywords and _may_follow_the_count(name, answer, call, hides_keywords):
                changes[name] = answer.keywords[name]
    for name in _idle_keywords(answer, call, hides_keywords):
        if name not in written_earlier:
            changes.pop(name, None)
    return changes


def _needs_workers(keywords: dict[str, Value]) -> bool:
    """Returns True if torch accepts these keywords only for a loader with workers."""
    return any(keywords.get(name, value) != value for name, value in WITHOUT_WORKERS.items())


def _count_may_vary(call: Call, hides_keywords: bool) -> bool:
    """Returns True if the call's `num_workers` is not a constant, and so may differ in another run.

    `hides_keywords` is True if the call has a `**` argument, which may hold the count.
    """
    count = call.value_of("num_workers")
    if count is None:
        return hides_keywords
    return not isinstance(count, ast.Constant)


def _idle_keywords(answer: CallAnswer, call: Call, hides_keywords: bool) -> list[str]:
    """Returns the keywords for workers that need not be written, since their tuned value is the default.

    `hides_keywords` is True if the call may get keywords that it does not show, from a `**` argument. The
    list is then empty. So it is if the call is not of torch's own DataLoader, or an earlier `apply` has
    wrapped it.
    """
    if hides_keywords or not call.is_readable or answer.site.was_wrapped:
        return []
    if not answer.site.has_torchs_defaults:
        return []
    not_the_defaults = answer.changes_from(Settings())
    return [name for name in WITHOUT_WORKERS if name not in not_the_defaults and not call.value_of(name)]


def _may_follow_the_count(name: str, answer: CallAnswer, call: Call, hides_keywords: bool) -> bool:
    """Returns True if this keyword must be set along with `num_workers`, as it may suit only the old count.

    `hides_keywords` is True if the call has a `**` argument, which may hold a keyword that torch refuses
    without workers. A site has a `prefix` if the call builds a framework's settings object, and not the
    loader.
    """
    if call.value_of(name):
        return True
    if hides_keywords and answer.settings.num_workers == 0:
        return True
    if name == "multiprocessing_context":
        return answer.workload.context_depends_on_count
    if name == "persistent_workers":
        # Another library's function or class often has a default of its own.
        has_torchs_parameters = "multiprocessing_context" in answer.site.positional
        return not has_torchs_parameters and not answer.site.prefix
    return False


def _reaches_the_loader(answer: CallAnswer, call: Call, keywords: dict[str, Value]) -> bool:
    """Returns True if these keywords and the answer's code can be written as arguments of the call.

    Otherwise the call must be wrapped, as `tuned(DataLoader)(...)`. That is so if it may also build loaders
    that were not checked, or does not pass one of these arguments on to its DataLoader (`takes` lists those
    that it does).
    """
    if guard.may_build_others(answer):
        return False
    if answer.site.was_wrapped:
        return False  # The earlier answer's wrapper would override the call's own keywords.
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

    `may_lose_their_init` is True if the source shows that another run may have a function that the tuning did
    not see. The call must then have the argument, and be a plain one (`takes_keywords`): its settings are
    given by name, and the callee adds no function of its own. Otherwise the tuning shows whether there is a
    function.
    """
    given = call.value_of("worker_init_fn")
    if guard.may_lose_their_init(answer):
        return given is None or not answer.site.takes_keywords
    shows_a_function = given is not None and not isinstance(given, ast.Constant)
    return not shows_a_function and any(workload.has_worker_init for workload in answer.workloads)
