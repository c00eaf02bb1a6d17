"""Completes a result that an earlier release saved, so that it opens whole and prints like a new one.

Such a result lacks `keywords_only`. That field holds the best settings that need no extra code. A report
compares the answer with them, to say what the code gains. They can often be worked out from the estimates
that the file does hold.
"""

from dataclasses import replace

from loadertune import frameworks
from loadertune.answer.snippet import choice_of
from loadertune.results import Choice, Result


def with_keywords_only(result: Result) -> Result:
    """Return the result with its best settings that need no extra code, which older releases did not save.

    They are filled in for each loader, and their time for a script's whole run. A report needs them to say
    what the extra code gains.
    """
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
    """Return one loader's result with `keywords_only` set to its fastest timed settings without code.

    The result is unchanged if it has that field already, if its answer has no code, or if nothing comparable
    was timed.
    """
    answer = loader.estimate_of(loader.recommendation.settings)
    if loader.keywords_only is not None or answer is None or not answer.settings.remedies:
        return loader
    timed = []
    for estimate in loader.estimates:
        # Times with a simulated training step cannot be compared with times on a script's real steps.
        compares = estimate.real_steps == answer.real_steps and not estimate.predicted
        if compares and estimate.eligible and not estimate.settings.remedies:
            timed.append(estimate)

    # If only the user's own settings were timed, they must not be presented as the best keywords.
    # So some timed settings must be like the answer in having workers, or in having none.
    has_workers = answer.settings.num_workers > 0
    if not any((estimate.settings.num_workers > 0) == has_workers for estimate in timed):
        return loader
    best = min(timed, key=lambda estimate: estimate.projected_seconds)
    return replace(loader, keywords_only=choice_of(best.settings, loader.workload, best.projected_seconds))


def _seconds_that_code_saves(script: Result) -> float | None:
    """Return the seconds that the extra code saves over keywords alone, in all loaders.

    Return None if there is no code, if a loader's saving is unknown, or if two loaders feed the same steps,
    since their savings do not simply add up.
    """
    with_code = [loader for loader in script.loaders if loader.recommendation.settings.remedies]
    if not with_code or any(loader.workload.also_trains for loader in script.loaders):
        return None
    seconds = 0.0
    for loader in with_code:
        if loader.keywords_only is None:
            return None
        before = loader.keywords_only.projected_seconds
        after = loader.recommendation.projected_seconds
        if before is None or after is None:
            return None
        seconds += before - after
    return seconds


def with_the_saved_pinning(rebuilt: Result, saved: Result) -> Result:
    """Return the rebuilt result, with `pin_memory` back in each `kwargs` field that had it in the file.

    Version 0.1.0 saved that keyword even where it could not be measured. The snippet now leaves it out, but a
    saved file must open with all of its fields.
    """
    framework = frameworks.named(rebuilt.workload.framework)
    name = f"{framework.keyword_prefix}pin_memory"

    def restored(choice: Choice, saved_choice: Choice) -> Choice:
        value = saved_choice.kwargs.get(name, saved_choice.kwargs.get("pin_memory"))
        if not isinstance(value, bool) or name in choice.kwargs:
            return choice
        return replace(choice, kwargs={**choice.kwargs, name: value})

    others = map(with_the_saved_pinning, rebuilt.other_loaders, saved.other_loaders)
    return replace(
        rebuilt,
        baseline=restored(rebuilt.baseline, saved.baseline),
        recommendation=restored(rebuilt.recommendation, saved.recommendation),
        other_loaders=tuple(others),
    )
