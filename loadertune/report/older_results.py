"""Works out the best keywords alone for a result that was saved without them, where its trials allow."""

from dataclasses import replace

from loadertune.answer.snippet import choice_of
from loadertune.results import Result


def with_keywords_only(result: Result) -> Result:
    others = tuple(_with_its_best_keywords(other) for other in result.other_loaders)
    result = replace(_with_its_best_keywords(result), other_loaders=others)
    whole = result.whole_run
    if whole is None or whole.keywords_only_seconds is not None:
        return result
    saved_seconds = _seconds_that_code_saves(result)
    if saved_seconds is None:
        return result
    whole = replace(whole, keywords_only_seconds=whole.projected_seconds + saved_seconds)
    return replace(result, whole_run=whole)


def _with_its_best_keywords(loader: Result) -> Result:
    answer = loader.estimate_of(loader.recommendation.settings)
    if loader.keywords_only is not None or answer is None or not answer.settings.remedies:
        return loader
    timed = []
    for estimate in loader.estimates:
        # Figures from a stand-in step do not compare with those from a script's own steps.
        compares = estimate.real_steps == answer.real_steps and not estimate.predicted
        if compares and estimate.eligible and not estimate.settings.remedies:
            timed.append(estimate)

    # The user's own settings alone would pass for the best keywords, though no others had a trial.
    has_workers = answer.settings.num_workers > 0
    if not any((estimate.settings.num_workers > 0) == has_workers for estimate in timed):
        return loader
    best = min(timed, key=lambda estimate: estimate.projected_seconds)
    return replace(loader, keywords_only=choice_of(best.settings, loader.workload, best.projected_seconds))


def _seconds_that_code_saves(script: Result) -> float | None:
    """Returns None if there is no code, or if the loaders' savings are unknown or do not simply add up."""
    with_code = [loader for loader in script.loaders if loader.recommendation.settings.remedies]
    if not with_code or any(loader.workload.also_trains for loader in script.loaders):
        return None
    seconds = 0.0
    for loader in with_code:
        before = loader.keywords_only.projected_seconds if loader.keywords_only else None
        after = loader.recommendation.projected_seconds
        if before is None or after is None:
            return None
        seconds += before - after
    return seconds
