"""What the user of `run` does with the answer: give a flag, `exec`, `apply`, or paste it."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence

from loadertune.model.privacy import HIDDEN
from loadertune.model.units import listed
from loadertune.remedies import wraps
from loadertune.report import wording
from loadertune.results import KEYWORDS, Result
from loadertune.results.result import is_safe_as_it_is
from loadertune.snippet import variables_of

_INSTALLED = re.compile(r"(site|dist)-packages[/\\]")


def as_typed(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def changes_anything(result: Result) -> bool:
    return any(
        own.recommendation.settings != own.baseline.settings for own in (result, *result.other_loaders)
    )


def commands(result: Result, saved: str) -> list[tuple[str, str]]:
    """Each with its purpose. `saved` names the result's file."""
    site, target = result.workload.site, result.workload.target
    if site is None or not changes_anything(result):
        return []
    script = target.removesuffix(f" {HIDDEN}")
    words = (
        [script]
        if script.endswith(".py") or not all(map(str.isidentifier, script.split(".")))
        else ["-m", script]
    )
    steps = [("Train with it", f"loadertune exec {as_typed([saved, *words])}{' ARGS' * (script != target)}")]
    is_theirs = site.fingerprint and not _INSTALLED.search(site.file) and not os.path.isabs(site.file)
    if is_theirs and (not result.shortcut or _beyond_the_flags(result) or not is_safe_as_it_is(result)):
        steps.append((f"Or edit {site.place}", f"loadertune apply {as_typed([saved])} --write"))
    return steps


def _beyond_the_flags(result: Result) -> list[str]:
    missing: dict[str, None] = {}
    for own in (result, *result.other_loaders):
        got, wanted = (own.shortcut or own.baseline).settings, own.recommendation.settings
        names = [k.name for k in KEYWORDS if getattr(got, k.name) != getattr(wanted, k.name)]
        names += wanted.remedies
        missing |= dict.fromkeys(names if own is result else [f"the {wording.role(own)}"] * bool(names))
    return list(missing)


def shortcut(result: Result) -> str | None:
    """What the script's own arguments gain alone, and what they cannot say."""
    if result.shortcut is None:
        return None
    missing = _beyond_the_flags(result)
    flags, now = f"`{as_typed(result.shortcut.arguments)}`", result.baseline.projected_seconds
    if not missing:
        return f"Give the script {flags}. That is the whole answer."
    ratio = now / result.shortcut.projected_seconds if now and result.shortcut.projected_seconds else None
    gain = (
        "is safe"
        if ratio is None
        else f"gives about {wording.times(ratio)}"
        if ratio > 1.05
        else "gains nothing"
    )
    return f"{flags} alone {gain}; {listed(missing)} need{'s' * (len(missing) == 1)} exec or an edit."


def where_to_paste(result: Result) -> list[str]:
    """A paragraph for each line of the script that builds a tuned loader."""
    lines = {result.workload.site: _where(result, "loader_kwargs", "The loader")}
    for name, other in zip(variables_of(result), result.other_loaders, strict=True):
        lines.setdefault(other.workload.site, _where(other, name, f"The {wording.role(other)}"))
    return list(filter(None, lines.values()))


def _where(result: Result, name: str | None, which: str) -> str | None:
    site = result.workload.site
    if site is None:
        return None
    call = f"{site.call}(...)" if site.call else "the call"
    built = (
        f"{which} is {'set up' if result.workload.trainer_keywords else 'built'} by {call} at {site.place}."
    )
    on_its_line = (own for own in (result, *result.other_loaders) if own.workload.site == site)
    if all(own.recommendation.settings == own.baseline.settings for own in on_its_line):
        return built
    if site.fingerprint and not {*result.recommendation.settings.keywords} <= {*site.takes}:
        return f"{built} That call does not take all these keywords, so use exec or apply."
    named = [argument for argument in site.arguments if not argument.startswith("**")]
    what = f"replace {listed(named)} there with **{name}." if named else f"add **{name} there."
    if wraps(result.recommendation.settings):
        prefix = (name or "").removesuffix("loader_kwargs")
        what += f" Give it {prefix}wrap_dataset(dataset) in place of the dataset."
    if spread := [argument for argument in site.arguments if argument.startswith("**")]:
        what += f" Keep {listed(spread)}, less any of the arguments that the snippet's comment names."
    return f"{built} To paste by hand, {what}"
