"""Explains an answer that needs set-up code (remedies) besides DataLoader keywords.

The report says what the code does, what it gains over keywords alone, and how to do without it.
"""

from loadertune import remedies
from loadertune.answer.keywords import literal
from loadertune.report import wording
from loadertune.results import Estimate, Result
from loadertune.units import listed


def has_code(result: Result) -> bool:
    """Return True if the recommendation for any loader includes set-up code besides its keywords."""
    return any(loader.recommendation.settings.remedies for loader in result.loaders)


def explanation_of(result: Result) -> str | None:
    """Return the paragraph that explains the answer's extra code, or None if it has none."""
    if not has_code(result):
        return None
    return wording.joined(_what_it_does(result), _why_it_is_there(result), _without_it(result))


def _what_it_does(result: Result) -> str:
    """Return one sentence that lists what each piece of extra code (each remedy) in the answer does."""
    clauses = []
    for loader in result.loaders:
        for remedy in remedies.used_by(loader.recommendation.settings):
            clauses.append(f"{remedy.does} ({remedy.name})")
    distinct = list(dict.fromkeys(clauses))
    if len(distinct) > 1:
        distinct[-1] = f"and {distinct[-1]}"
    actions = "; ".join(distinct)  # A clause may have commas of its own.
    return f"The extra code {actions}."


def legend_of(estimates: list[Estimate], result: Result) -> str | None:
    """Return a sentence that explains the extra code (remedies) named in a table's rows, or None.

    Code that is in the answer itself is left out, since the report explains that elsewhere.
    """
    explained: set[str] = set()
    for loader in result.loaders:
        explained.update(loader.recommendation.settings.remedies)
    clauses = []
    for estimate in estimates:
        for remedy in remedies.used_by(estimate.settings):
            if remedy.name not in explained:
                explained.add(remedy.name)
                clauses.append(f"{remedy.name} {remedy.does}")
    if not clauses:
        return None
    return f"Extra code in the table: {'; '.join(clauses)}."


def _why_it_is_there(result: Result) -> str | None:
    """Say which problems the answer's extra code cures and how much speed it adds, if either is known."""
    cured = _cured_codes(result)
    ratio = gain_over_keywords(result)
    if cured and ratio is not None and ratio > 1:
        return f"It cures {listed(cured)}, and is {wording.times(ratio)} faster than safe keywords alone."
    if cured:
        return f"It cures {listed(cured)}."
    if ratio is not None:
        return f"That is {wording.times(ratio)} faster than keywords alone."
    return None


def _cured_codes(result: Result) -> list[str]:
    """Return the names of the problems that would rule the answer out if it had only its keywords."""
    codes = []
    for loader in result.loaders:
        without_code = loader.recommendation.settings.but(remedies=())
        if without_code != loader.recommendation.settings:
            codes += [finding.code for finding in loader.findings if finding.rules_out(without_code)]
    return list(dict.fromkeys(codes))


def seconds_of(result: Result) -> tuple[float, float] | None:
    """Return the run time with the answer's extra code and with keywords alone, or None if unknown.

    For a script, both times are for its whole run, and not for one loader.
    """
    with_code = result.recommendation.projected_seconds
    without_code = None
    if result.whole_run is not None:
        with_code = result.whole_run.projected_seconds
        without_code = result.whole_run.keywords_only_seconds
    elif result.keywords_only is not None:
        without_code = result.keywords_only.projected_seconds
    if not with_code or not without_code:
        return None
    return with_code, without_code


def gain_over_keywords(result: Result) -> float | None:
    """Return how many times faster the extra code is than keywords alone, or None if unknown."""
    seconds = seconds_of(result)
    if seconds is None:
        return None
    with_code, without_code = seconds
    return without_code / with_code


def _without_it(result: Result) -> str:
    """Tell the user how to get an answer that has only DataLoader keywords, and no extra code."""
    option = "--no-remedies"
    conflicting = [flag for flag in ("--wrap", "--cache") if flag in result.options]
    if conflicting:
        option += f" in place of {listed(conflicting)}"
    if result.keywords_only is None:
        return f"For keywords alone, tune with {option}."
    keywords = [f"{name}={literal(value)}" for name, value in result.keywords_only.kwargs.items()]
    return f"To do without it, use {', '.join(keywords)}, or tune with {option}."
