"""Whatever a tuning finds, its report must not repeat or contradict itself.

Each function in PROPERTIES asserts one rule about a result and its screen. The test applies them all to
results that are generated at random on a simulated machine.
"""

import io
import re
from collections import Counter

import pytest
from generated_results import generated, with_variations
from rich.console import Console

from loadertune.findings import table
from loadertune.remedies import could_change_the_data
from loadertune.report.extra_code import gain_over_keywords
from loadertune.report.screen import print_result

KEEPING = ("Already as good as it gets", "Limited by loading", "Held back")
ANY_KIND = "|".join([*KEEPING, "Faster", "Slower but correct", "Not settled"])
VERDICT = re.compile(rf"\b({ANY_KIND}): ")
DATA = re.compile(r"Data check|Data unverified|The data was checked|The data check found")
LIMIT = re.compile(r"\b(?:is|are) (?:then )?the limit\b")
# Advice in one of these forms assumes that the user gave the option.
BLAMED_OPTION = re.compile(
    r"(?:without|[Dd]rop|[Rr]aise|in place of) (--[a-z-]+)|(--[a-z-]+) (?:allows|runs)"
)


def screen_of(result):
    """Return the result's short terminal report, with each paragraph on one line and single spaces."""
    console = Console(file=io.StringIO(), width=10_000)
    print_result(console, result)
    return re.sub(" +", " ", console.file.getvalue())


def changes_anything(result):
    """Return True if any loader is recommended settings other than its present ones."""
    return any(loader.recommendation.settings != loader.baseline.settings for loader in result.loaders)


def each_part_is_said_once(result, screen):
    """Assert that there is one verdict, one data check and, if anything was timed, one bottleneck."""
    assert len(VERDICT.findall(screen)) == 1
    assert len(DATA.findall(screen)) == 1
    was_timed = result.recommendation.projected_seconds is not None
    assert len(LIMIT.findall(screen)) == int(was_timed)


def no_sentence_is_repeated(result, screen):
    """Assert that no paragraph is on the screen twice."""
    for paragraph, count in Counter(screen.strip().splitlines()).items():
        if paragraph.strip():
            assert count == 1, paragraph


def keeping_the_settings_asks_for_nothing(result, screen):
    """Assert that a verdict to keep the settings changes none, and that no change offers no command."""
    if VERDICT.search(screen)[1] in KEEPING:
        assert not changes_anything(result)
    if not changes_anything(result):
        assert "loadertune exec" not in screen
        assert "would cost" not in screen


def a_change_to_a_script_says_how_to_make_it(result, screen):
    """Assert that a script with new settings is shown the `exec` command."""
    if result.workload.site is not None and changes_anything(result):
        assert "loadertune exec" in screen


def the_verdict_agrees_with_the_wait(result, screen):
    """Assert that loading is called the limit only if training waits 10% or more, and the reverse."""
    shares = re.findall(r"(?:Loading costs|would cost) (?:under )?(\d+)%", screen)
    if not shares:
        return
    last_share = int(shares[-1])
    if "Already as good as it gets" in screen or re.search("The step is (then )?the limit", screen):
        assert last_share <= 10
    if "Limited by loading" in screen:
        assert last_share >= 10
    assert "cost 0%" not in screen


def faster_means_a_shorter_run(result, screen):
    """Assert that a verdict of "Faster" has a shorter run with the answer than without it."""
    if VERDICT.search(screen)[1] != "Faster":
        return
    before = result.baseline.projected_seconds
    after = result.recommendation.projected_seconds
    if result.whole_run is not None:
        before = result.whole_run.baseline_seconds
        after = result.whole_run.projected_seconds
    assert after < before


def passed_means_checked(result, screen):
    """Assert that "Data check passed" appears only if some loader needed a check, and all such passed."""
    if "Data check passed" in screen:
        checked = [
            loader for loader in result.loaders if could_change_the_data(loader.recommendation.settings)
        ]
        assert checked
        assert all(loader.data_check == "passed" for loader in checked)


def only_given_options_are_blamed(result, screen):
    """Assert that the user is told to drop or raise only options that they gave."""
    for match in BLAMED_OPTION.finditer(screen):
        assert (match[1] or match[2]) in result.options


def code_is_explained_beside_the_keywords(result, screen):
    """Assert that extra code, and the way to do without it, are mentioned just when the answer has some."""
    has_code = any(loader.recommendation.settings.remedies for loader in result.loaders)
    assert ("The extra code" in screen) == has_code
    assert ("--no-remedies" in screen) == has_code


def a_ban_says_how_to_lift_it(result, screen):
    """Assert that each finding that rules settings out shows its `--allow` option, if it has one."""
    for finding in result.findings:
        if finding.bans and table.kind_of(finding).may_be_allowed:
            assert f"--allow {finding.code}" in screen


def no_unused_start_method_is_warned_of(result, screen):
    """Assert that a user who only ever forks is not warned about spawned workers."""
    used = {result.machine.default_context}
    for loader in result.loaders:
        used.add(loader.baseline.settings.multiprocessing_context)
        used.add(loader.recommendation.settings.multiprocessing_context)
    if used <= {None, "fork"} and "--contexts" not in result.options:
        assert "A lambda cannot go to spawn workers" not in screen


def no_start_is_warned_of_without_its_workers(result, screen):
    """Assert that a slow worker start is mentioned only for a start method that the answer uses."""
    used = {loader.recommendation.settings.multiprocessing_context for loader in result.loaders}
    for context in re.findall(r"A (\w+) worker takes", screen):
        assert context in used


def the_budget_agrees_with_the_rest(result, screen):
    """Assert that a batch's time is given at most once, and that checked data is not called unchecked."""
    assert len(re.findall(r"[Aa] batch takes", screen)) <= 1
    if "Data check passed" in screen:
        assert not re.search("before the data was checked|unchecked", screen)


def the_default_budget_gives_an_answer(result, screen):
    """Assert that the budget is never called too small unless the user set it."""
    if "--budget" not in result.options:
        assert "too small to verify" not in screen
        assert "would confirm the prediction" not in screen
        assert "A larger --budget" not in screen


def code_gains_a_tenth_over_the_keywords(result, screen):
    """Assert that extra code is shown with the time of keywords alone, and is 10% faster than they are."""
    if "The extra code" not in screen:
        return
    assert re.search("[Kk]eywords alone.* [\\d.]+ (ms|s|min|h)", screen)
    assert gain_over_keywords(result) >= 1.1


PROPERTIES = [
    each_part_is_said_once,
    no_sentence_is_repeated,
    keeping_the_settings_asks_for_nothing,
    a_change_to_a_script_says_how_to_make_it,
    the_verdict_agrees_with_the_wait,
    faster_means_a_shorter_run,
    passed_means_checked,
    only_given_options_are_blamed,
    code_is_explained_beside_the_keywords,
    a_ban_says_how_to_lift_it,
    no_unused_start_method_is_warned_of,
    no_start_is_warned_of_without_its_workers,
    the_budget_agrees_with_the_rest,
    the_default_budget_gives_an_answer,
    code_gains_a_tenth_over_the_keywords,
]
MANY_SEEDS = [pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 300)]


@pytest.mark.parametrize("seed", [*range(8), *MANY_SEEDS])
def test_the_screen_tells_one_story(seed):
    for result in with_variations(generated(seed)):
        screen = screen_of(result)
        print(screen)  # pytest shows it with a failure.
        for assert_property in PROPERTIES:
            assert_property(result, screen)
