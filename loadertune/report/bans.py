"""Explains a finding that rules out settings: which ones, how much speed that costs, and how to lift it.

A finding is a problem or a note from the checks. Each of its bans describes settings that it rules out.
"""

from dataclasses import replace

from loadertune.findings import table
from loadertune.report import wording
from loadertune.results import CONTEXTS, Ban, Finding, Result
from loadertune.units import counted, listed


def costed_for_the_whole_run(finding: Finding, loader: Result, script: Result) -> Finding:
    """Return the finding with the speed-up from fixing it rescaled from one loader to the whole script.

    Fixing the finding saves the same seconds either way, but they are a smaller share of the script's whole
    run.
    """
    loader_seconds = loader.recommendation.projected_seconds
    if finding.speedup_if_fixed is None or script.whole_run is None or not loader_seconds:
        return finding
    whole_seconds = max(script.whole_run.projected_seconds, loader_seconds)
    saved_seconds = loader_seconds - loader_seconds / finding.speedup_if_fixed
    return replace(finding, speedup_if_fixed=whole_seconds / (whole_seconds - saved_seconds))


def codes_that_cost_speed(result: Result) -> list[str]:
    """Return the codes of the findings whose fix would make the whole run notably faster."""
    codes = []
    for loader in result.loaders:
        for finding in loader.findings:
            speedup = costed_for_the_whole_run(finding, loader, result).speedup_if_fixed
            if speedup is not None and speedup > wording.NOTABLE_SPEEDUP:
                codes.append(finding.code)
    return list(dict.fromkeys(codes))


def with_its_ban_explained(finding: Finding) -> Finding:
    """Return the finding with a message that adds which settings it rules out, and how to accept it.

    The message also gives the speed that the ban costs, so `speedup_if_fixed` is cleared to avoid saying that
    twice. A finding that rules out nothing, or that `--allow` cannot accept, is returned unchanged.
    """
    if not finding.bans or not table.kind_of(finding).may_be_allowed:
        return finding
    ruled_out = list(dict.fromkeys(_settings_in_words(ban) for ban in finding.bans))
    sentences = [finding.message, f"This rules out {listed(ruled_out)}.", wording.cost_of_a_ban(finding)]
    option = f"--allow {finding.code}"
    if option not in wording.joined(*sentences):
        sentences.append(f"If it is harmless to you, {option} lifts that.")
    return replace(finding, message=wording.joined(*sentences), speedup_if_fixed=None)


def _settings_in_words(ban: Ban) -> str:
    """Describe the settings that a ban rules out, as in "2 or more persistent workers"."""
    if ban.max_workers == 0:
        return "loading without workers"
    kinds = []
    if ban.persistent is not None:
        kinds.append("persistent" if ban.persistent else "restarting")
    if set(ban.contexts) != set(CONTEXTS):
        kinds.append(" or ".join(ban.contexts))
    noun = " ".join([*kinds, "worker"])

    if ban.max_workers == ban.min_workers:
        phrase = counted(ban.min_workers, noun)
    elif ban.max_workers is not None:
        phrase = f"{ban.min_workers} to {ban.max_workers} {noun}s"
    elif ban.min_workers > 1:
        phrase = f"{ban.min_workers} or more {noun}s"
    else:
        phrase = f"{noun}s"
    if ban.unless_workers is not None:
        phrase += f" other than your {ban.unless_workers}"
    if ban.remedies:
        phrase += f" with {listed(list(ban.remedies))}"
    if ban.unless_remedy is not None:
        phrase += f" without {ban.unless_remedy}"
    return phrase
