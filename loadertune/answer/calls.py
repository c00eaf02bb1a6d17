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
        """The tuning's record of the call in the script, which lists the arguments that this answer replaces.

        `pin_memory` is not among them if it could not be measured. Only a script's answer has such a record.
        """
        site = self.workload.site
        assert site is not None
        if self.decides_pinning:
            return site
        replaced = tuple(name for name in site.arguments if name != f"{site.prefix}pin_memory")
        return replace(site, arguments=replaced)

    @property
    def is_a_change(self) -> bool:
        """True if some loader of the call is to get other settings than it has now."""
        return any(is_changed(loader) for loader in self.loaders)

    @property
    def present_settings(self) -> list[Settings]:
        """The settings that each loader has now."""
        return [loader.baseline.settings for loader in self.loaders]

    @property
    def settings_with_flags(self) -> list[Settings]:
        """The settings that each loader has once the script is given the flags that we recommend."""
        settings = []
        for loader in self.loaders:
            if loader.shortcut is None:
                settings.append(loader.baseline.settings)
            else:
                settings.append(loader.shortcut.settings)
        return settings

    @property
    def flags_are_enough(self) -> bool:
        """True if the script's own flags, such as `--workers 4`, give the whole answer, so no edit is needed.

        They cannot if the answer has remedies, which are extra code such as a worker_init_fn.
        """
        if not self.is_a_change and self.settings_with_flags == self.present_settings:
            return True
        return not self.settings.remedies and not self.changes_from(*self.settings_with_flags)


def is_changed(loader: Result) -> bool:
    """Returns True if the recommended settings are not those that the loader has now."""
    return loader.recommendation.settings != loader.baseline.settings


def answers_of(result: Result) -> list[CallAnswer]:
    """Returns one answer for each DataLoader call in the user's code, with the training loader's first.

    Loaders that are built by the same call, as in a helper function, share an answer.
    """
    by_site: dict[CallSite | None, list[Result]] = {}
    for loader in result.loaders:
        by_site.setdefault(loader.workload.site, []).append(loader)
    taken = own_functions(loader.workload for loader in result.loaders)
    answers: list[CallAnswer] = []
    for loaders in by_site.values():
        answer = CallAnswer(
            settings=loaders[0].recommendation.settings,
            workloads=tuple(loader.workload for loader in loaders),
            names=Names(_prefix_for(loaders, answers), taken),
            can_pin=loaders[0].machine.accelerator is not None,
            loaders=tuple(loaders),
        )
        answers.append(answer)
    return answers


def _prefix_for(loaders: list[Result], earlier: list[CallAnswer]) -> str:
    """Returns a prefix for the names that one DataLoader call's answer defines, as in `val_loader_kwargs`.

    It keeps them apart from the names of the `earlier` calls. The first call gets no prefix.
    """
    if not earlier:
        return ""
    changed = [loader for loader in loaders if is_changed(loader)]
    if not changed:
        return f"other{len(earlier)}_"
    workload = changed[0].workload
    is_for_validation = workload.learns and not workload.also_trains
    role = "val" if is_for_validation else "second"
    used = {answer.names.prefix for answer in earlier}
    prefix = f"{role}_"
    number = 1
    while prefix in used:
        number += 1
        prefix = f"{role}{number}_"
    return prefix


def answers_for_the_script(result: Result) -> list[CallAnswer]:
    """Returns the answers as `exec` and `apply` need them, whose code goes into a module of its own.

    That code never names the user's worker_init_fn. `exec` and `apply` take that function from the script,
    and not from a result file, which may be a stranger's.
    """
    answers = []
    for answer in answers_of(result):
        if answer.workload.site is None:
            raise LoadertuneError(
                "This result is for a dataset, not a script, so it does not say where the loader is built."
                " Paste what `loadertune show` prints, or tune the script:\n"
                "  loadertune run train.py"
            )
        workloads = tuple(workload.but(worker_init=None) for workload in answer.workloads)
        answers.append(replace(answer, workloads=workloads, names=Names(answer.names.prefix)))
    return answers


def module_of(answers: list[CallAnswer], helpers: list[Code], blocks: Sequence[str] = ()) -> str:
    """Returns the source of the module that `loadertune exec` imports and that `loadertune apply` saves.

    It has the top-level code of the remedies (extra code that the settings need) and the `helpers`. Each
    answer's worker_init_fn and dataset wrapper follow, and then the further source `blocks`.
    """
    codes = []
    functions = []
    for answer in answers:
        if answer.is_a_change:
            codes += answer.codes
            functions += set_up.function_blocks(answer.codes, answer.names)
    codes += set_up.with_their_needs(helpers)
    docstring = '"""DataLoader set-up, as loadertune recommends it."""'
    return set_up.join_blocks([docstring, *set_up.shared_blocks(codes), *functions, *blocks])
