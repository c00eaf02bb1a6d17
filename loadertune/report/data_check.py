"""Says whether the answer's data was checked. Every report has this sentence, once."""

from loadertune.findings import table
from loadertune.findings.data import UNVERIFIED
from loadertune.remedies import could_change_the_data
from loadertune.results import Finding, Result
from loadertune.units import listed

_UNVERIFIED = "Data unverified: "


def data_check_of(result: Result) -> str:
    """Return the sentence that says whether the recommended settings were shown to deliver the right data.

    A fault is a finding that shows a real change to the data. If it has `bans`, it rules out some settings,
    which the answer avoids. If it has none, no settings cure it.
    """
    if any(_is_unverified(loader) for loader in result.loaders):
        doubts = [finding.message.removeprefix(_UNVERIFIED) for finding in quoted_findings(result)]
        reasons = " Also, ".join(dict.fromkeys(doubts))
        return _UNVERIFIED + (reasons or "these settings were not shown to keep it.")

    faults = []
    for loader in result.loaders:
        faults += [finding for finding in loader.findings if is_a_fault(finding)]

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
    """Return True if the finding shows a real change to the data, and not just that it is unverified.

    The findings about changes to the data are those that `--allow` can accept (`may_be_allowed`), unlike a
    failure to run.
    """
    return table.kind_of(finding).may_be_allowed and not is_a_doubt(finding)


def is_a_doubt(finding: Finding) -> bool:
    """Return True for a finding that says why the data of the recommended settings is unverified.

    An `unverified` finding with `bans` is about other settings, which it rules out.
    """
    return UNVERIFIED.matches(finding) and not finding.bans


def quoted_findings(result: Result) -> list[Finding]:
    """Return the findings that say why the data is unverified.

    `data_check_of` quotes their messages in full, so a report need not show them again.
    """
    doubts = []
    for loader in result.loaders:
        if _is_unverified(loader):
            doubts += [finding for finding in loader.findings if is_a_doubt(finding)]
    return doubts


def _is_unverified(loader: Result) -> bool:
    """Return True if the recommended settings could change the data, and did not pass the data check."""
    return loader.data_check != "passed" and _needs_a_check(loader)


def _needs_a_check(loader: Result) -> bool:
    """Return True if the recommended settings have workers or code that could change the data."""
    return could_change_the_data(loader.recommendation.settings)


def _codes_of(findings: list[Finding]) -> str:
    """Return the findings' distinct codes as a phrase, such as "a, b and c"."""
    codes = dict.fromkeys(finding.code for finding in findings)
    return listed(list(codes))
