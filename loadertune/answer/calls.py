"""Turns a result into one answer for each call that builds its loaders.

A script may build several loaders with one call, as a helper function does. They share an answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loadertune.answer import set_up
from loadertune.answer.keywords import Answer
from loadertune.answer.names import Names, own_functions
from loadertune.errors import LoadertuneError
from loadertune.remedies.code import Code
from loadertune.results import CallSite, Result, Settings


@dataclass(frozen=True, kw_only=True)
class CallAnswer(Answer):
    """An answer, with the results of the loaders that its call builds."""

    loaders: tuple[Result, ...]

    @property
    def site(self) -> CallSite:
        """The place of the call. Only a script's answers have one."""
        assert self.workload.site is not None
        return self.workload.site

    @property
    def is_a_change(self) -> bool:
        return any(is_changed(loader) for loader in self.loaders)

    @property
    def present_settings(self) -> list[Settings]:
        """The settings that each loader has now."""
        return [loader.baseline.settings for loader in self.loaders]

    @property
    def settings_with_flags(self) -> list[Settings]:
        """The settings that each loader has once the script is given the flags that we recommend."""
        return [(loader.shortcut or loader.baseline).settings for loader in self.loaders]

    @property
    def flags_are_enough(self) -> bool:
        """True if those flags leave nothing for `exec` or an edit to do."""
        if not self.is_a_change and self.settings_with_flags == self.present_settings:
            return True
        return not self.settings.remedies and not self.changes_from(*self.settings_with_flags)


def is_changed(loader: Result) -> bool:
    return loader.recommendation.settings != loader.baseline.settings


def answers_of(result: Result) -> list[CallAnswer]:
    """Returns an answer for each call. The training loader's comes first."""
    all_loaders = (result, *result.other_loaders)
    by_site: dict[CallSite | None, list[Result]] = {}
    for loader in all_loaders:
        by_site.setdefault(loader.workload.site, []).append(loader)
    taken = own_functions(loader.workload for loader in all_loaders)
    answers: list[CallAnswer] = []
    for loaders in by_site.values():
        answer = CallAnswer(
            settings=loaders[0].recommendation.settings,
            workloads=tuple(loader.workload for loader in loaders),
            names=Names(_prefix_for(loaders, answers), taken),
            decides_pinning=bool(loaders[0].machine.accelerator),
            loaders=tuple(loaders),
        )
        answers.append(answer)
    return answers


def _prefix_for(loaders: list[Result], earlier: list[CallAnswer]) -> str:
    if not earlier:
        return ""
    changed = [loader for loader in loaders if is_changed(loader)]
    if not changed:
        return f"other{len(earlier)}_"
    workload = changed[0].workload
    role = "val" if workload.learns and not workload.also_trains else "second"
    used = {answer.names.prefix for answer in earlier}
    prefix = f"{role}_"
    number = 1
    while prefix in used:
        number += 1
        prefix = f"{role}{number}_"
    return prefix


def answers_for_the_script(result: Result) -> list[CallAnswer]:
    """Returns the answers as `exec` and `apply` need them, whose code goes into a module of its own.

    That code never names the user's worker_init_fn. They take it from the script, and not from a result
    file, which may be a stranger's.
    """
    answers = []
    for answer in answers_of(result):
        if answer.workload.site is None:
            raise LoadertuneError(
                "This result is for a dataset, not a script, so it does not say where the loader is built."
                " Paste what `loadertune show` prints, or tune the script:\n"
                "  loadertune run --output result.json train.py"
            )
        workloads = tuple(workload.but(worker_init=None) for workload in answer.workloads)
        answers.append(replace(answer, workloads=workloads, names=Names(answer.names.prefix)))
    return answers


def module_of(answers: list[CallAnswer], helpers: list[Code], blocks: Sequence[str] = ()) -> str:
    """Returns the text of a module with the helpers, these answers' functions, and then the blocks."""
    codes = []
    functions = []
    for answer in answers:
        if answer.is_a_change:
            codes += answer.codes
            functions += set_up.function_blocks(answer.codes, answer.names)
    codes += set_up.with_their_needs(helpers)
    docstring = '"""DataLoader set-up, as loadertune measured it."""'
    return set_up.join_blocks([docstring, *set_up.shared_blocks(codes), *functions, *blocks])
