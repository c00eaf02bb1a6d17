"""Says whether the answer's data was checked. Every report has this sentence, once."""

from loadertune.findings import table
from loadertune.findings.data import UNVERIFIED
from loadertune.remedies import could_change_the_data
from loadertune.results import Finding, Result
from loadertune.units import listed

_UNVERIFIED = "Data unverified: "


def data_check_of(result: Result) -> str:
    faults = []
    for loader in result.loaders:
        faults += [finding for finding in loader.findings if is_a_fault(finding)]

    if any(loader.data_check != "passed" and _needs_a_check(loader) for loader in result.loaders):
        doubts = [finding.message.removeprefix(_UNVERIFIED) for finding in _doubts_of(result)]
        reasons = " Also, ".join(dict.fromkeys(doubts))
        return _UNVERIFIED + (reasons or "these settings were not shown to keep it.")

    # Beside a fault, a bare "passed" would read as if nothing were wrong with the dataset.
    remaining = [fault for fault in faults if not fault.bans]
    if remaining:
        return f"The data check found {_codes_of(remaining)}, which these settings leave as it is."
    if faults:
        return f"The data was checked: these settings avoid {_codes_of(faults)}."
    if any(_needs_a_check(loader) for loader in result.loaders):
        return "Data check passed."
    return "Data check: not needed, since no worker and no code comes between your dataset and its batches."


def is_a_fault(finding: Finding) -> bool:
    """Returns True if the finding is about what training gets, and is not the mere doubt of `is_a_doubt`."""
    return table.kind_of(finding).may_be_allowed and not is_a_doubt(finding)


def is_a_doubt(finding: Finding) -> bool:
    """Returns True for the finding that says why the answer's own data is unverified."""
    return UNVERIFIED.matches(finding) and not finding.bans


def quoted_findings(result: Result) -> list[Finding]:
    """Returns the findings that `data_check_of` repeats whole, which therefore need no line of their own."""
    return _doubts_of(result)


def _doubts_of(result: Result) -> list[Finding]:
    doubts = []
    for loader in result.loaders:
        if loader.data_check != "passed" and _needs_a_check(loader):
            doubts += [finding for finding in loader.findings if is_a_doubt(finding)]
    return doubts


def _needs_a_check(loader: Result) -> bool:
    return could_change_the_data(loader.recommendation.settings)


def _codes_of(findings: list[Finding]) -> str:
    return listed(list(dict.fromkeys(finding.code for finding in findings)))
