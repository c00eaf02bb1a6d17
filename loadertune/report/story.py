"""Collects the sentences that every format of a report shares, so that the formats cannot disagree.

We call them the story. It has four parts: what to do and what that gains, what any extra code is for, whether
the data was checked, and what limits loading now. Each is written once, from the answer that the search
decided on. A finding that one of them already tells is left out of the findings that follow, so no fact is
said twice or in two ways.
"""

from dataclasses import dataclass, replace

from loadertune.findings import table
from loadertune.findings.budget import BUDGET_ENDED
from loadertune.findings.failures import SLOW_SHUTDOWN
from loadertune.findings.notes import TRY_A_WRAPPER
from loadertune.report import bans, data_check, extra_code, limit, verdict, wording
from loadertune.results import Context, Finding, Result
from loadertune.results.trial import JOIN_TIMEOUT


@dataclass(frozen=True)
class Story:
    """The sentences and findings of a result's report, before they are laid out for any format."""

    verdict: verdict.Verdict
    other_loaders: str | None  # This says what each of a script's other loaders gets.
    code: str | None  # This explains the answer's extra code, if it has any.
    data: str  # This says whether the data was checked.
    limit: str | None  # This says what loading costs training, and why.
    # The remaining findings follow, with the most urgent first.
    problems: list[Finding]  # Each is shown under its code.
    notes: list[Finding]
    background: list[Finding]  # These ask nothing of this user, so the short screen leaves them out.


def story_of(result: Result, details: bool = False) -> Story:
    """Write a report's main sentences, and sort the other findings into problems, notes and background.

    Background findings ask nothing of this user, so the default terminal report leaves them out. A finding
    that a main sentence already tells is not listed again.
    """
    lead = verdict.verdict_of(result)
    already_told = [lead.quotes, *data_check.quoted_findings(result)]
    problems = []
    notes = []
    background = []
    for finding in _most_urgent_first(result):
        if finding in already_told or limit.is_a_bottleneck(finding):
            continue
        if finding in wording.against_every_worker(result):
            notes.append(finding)
        elif _is_about_another_start_method(finding, result):
            background.append(finding)
        elif _is_a_problem(finding, result):
            problems.append(bans.with_its_ban_explained(finding))
        elif table.kind_of(finding).is_urgent:
            notes.append(finding)
        else:
            background.append(finding)
    return Story(
        verdict=lead,
        other_loaders=verdict.about_other_loaders(result, lead),
        code=extra_code.explanation_of(result),
        data=data_check.data_check_of(result),
        limit=limit.limit_of(result, details),
        problems=problems,
        notes=notes,
        background=background,
    )


def is_optional(note: Finding) -> bool:
    """Return True if the note only suggests another tuning, which might find a still faster answer."""
    return BUDGET_ENDED.matches(note) or TRY_A_WRAPPER.matches(note)


def _most_urgent_first(result: Result) -> list[Finding]:
    """Return all findings: those that rule out the user's settings, then problems, then notes."""

    def urgency(finding: Finding) -> tuple[bool, bool]:
        return finding.rules_out(result.baseline.settings), finding.level == "problem"

    return sorted(_findings_of_all_loaders(result), key=urgency, reverse=True)


def _findings_of_all_loaders(result: Result) -> list[Finding]:
    """Return the findings of all of a script's loaders, without repeats.

    Loaders often share a dataset, and so a finding. It is returned once, with the highest `speedup_if_fixed`
    of any. A finding that only a secondary loader has is kept only if it matters, and its message then names
    that loader.
    """
    by_text: dict[tuple[str, str], Finding] = {}
    for loader in result.loaders:
        for own_finding in loader.findings:
            finding = bans.costed_for_the_whole_run(own_finding, loader, result)
            text = finding.code, finding.message
            earlier = by_text.get(text)
            if earlier is not None:
                if (finding.speedup_if_fixed or 0.0) > (earlier.speedup_if_fixed or 0.0):
                    by_text[text] = replace(earlier, speedup_if_fixed=finding.speedup_if_fixed)
            elif loader is result:
                by_text[text] = finding
            elif _matters_to_the_script(finding):
                by_text[text] = replace(finding, message=f"In the {wording.role(loader)}: {finding.message}")
    return list(by_text.values())


def _matters_to_the_script(finding: Finding) -> bool:
    """Return True if a finding about one of a script's other loaders is worth the user's attention.

    One that holds for all loaders alike (`is_about_the_tuning`) is not, since the training loader has it too.
    """
    if table.kind_of(finding).is_about_the_tuning:
        return False
    return finding.level == "problem" or data_check.is_a_fault(finding)


def _is_a_problem(finding: Finding, result: Result) -> bool:
    """Return True if the report should show the finding prominently, under its code."""
    if finding.level == "problem" or finding.rules_out(result.baseline.settings):
        return True
    # The sentence on the data check names such a note by its code, and `--allow` takes that code.
    return data_check.is_a_fault(finding)


def _is_about_another_start_method(finding: Finding, result: Result) -> bool:
    """Return True if the finding affects only start methods that this user will not meet.

    The ones that matter are the machine's default, the user's present one and the recommended one.

    A finding that changes the data (`may_be_allowed`) always matters, and so does one that rules nothing out.
    A slow shutdown of workers matters only if the present or the recommended settings have it.
    """
    if SLOW_SHUTDOWN.matches(finding):
        return not any(_has_a_slow_shutdown(loader) for loader in result.loaders)
    if not finding.bans or table.kind_of(finding).may_be_allowed:
        return False
    in_play: set[Context | None] = set()
    for loader in result.loaders:
        in_play.add(loader.machine.default_context)
        in_play.add(loader.baseline.settings.multiprocessing_context)
        in_play.add(loader.recommendation.settings.multiprocessing_context)
    return all(in_play.isdisjoint(ban.contexts) for ban in finding.bans)


def _has_a_slow_shutdown(loader: Result) -> bool:
    """Return True if torch's wait for a worker to exit times out, now or with the answer."""
    for settings in (loader.baseline.settings, loader.recommendation.settings):
        estimate = loader.estimate_of(settings)
        if estimate is not None and (estimate.stalls or estimate.shutdown_seconds >= JOIN_TIMEOUT):
            return True
    return False
