"""Gathers the findings that a loader's result shows, in the order in which it shows them."""

from collections.abc import Iterator
from dataclasses import replace

from loadertune.checks.judging import failures, memory
from loadertune.findings import table
from loadertune.findings.data import UNVERIFIED
from loadertune.findings.machine import MEMORY_LIMIT
from loadertune.findings.script import GAIN_PROJECTED, LOST_ON_REAL_STEPS
from loadertune.privacy import scrub
from loadertune.remedies import used_by, without_speed_ups, wraps
from loadertune.results import Context, Finding, Machine, Settings
from loadertune.search.planning.candidates import Candidates
from loadertune.search.racing.schedule import NO_TIME_LEFT, TOO_FEW_STEPS
from loadertune.supervisor import wrapping
from loadertune.supervisor.decide import Decision, Reason
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.result import bottleneck, notes
from loadertune.supervisor.result.bottleneck_facts import facts_about
from loadertune.supervisor.result.budget_notes import budget_notes


def findings_about(
    tuning: LoaderTuning,
    decision: Decision,
    machine: Machine,
    run_seconds: float | None,
    doubt: str | None,
    interrupted: bool,
) -> list[Finding]:
    """Returns every problem and note for one loader's result, in the order in which they are shown.

    `run_seconds` is the length of the run with the answer. `doubt` says why the data counts as unverified, if
    it does.
    """
    runner = tuning.runner
    workload = tuning.workload
    chosen = decision.settings_for(tuning)
    costs = None
    if runner.forecast:
        costs = runner.forecast.model.costs

    findings = [*_faults(tuning, chosen), *_slow_starts_and_shutdowns(tuning, chosen)]
    findings += _limits(tuning, chosen)
    findings += _about_real_steps(tuning, decision)
    findings += notes.side_effects(chosen, workload)
    findings += notes.conditions(machine, workload, costs, run_seconds)
    if doubt and UNVERIFIED.first_in(findings) is None:
        findings.append(UNVERIFIED.finding(f"Data unverified: {doubt}."))
    if not interrupted:
        # If the search's winner was dropped in or before a race on real steps, the budget is not to blame.
        searched_for = chosen
        if tuning.race and tuning.race.wants_real_steps and tuning.race.has_a_favourite:
            searched_for = tuning.race.contenders[0]
        findings += budget_notes(tuning, searched_for)
    lagging = notes.lagging_rank(runner.log.trials, chosen, runner.constraints.nodes, workload)
    if lagging:
        findings.append(lagging)
    if tuning not in decision.overruled:
        findings += _bottleneck(tuning, chosen)
    findings += wrapping.findings(runner, chosen)
    return findings


def _faults(tuning: LoaderTuning, chosen: Settings) -> Iterator[Finding]:
    """Yields what the checks found, with each problem's cure or with what fixing it would gain.

    A cure is extra code (a remedy) in the chosen settings. The gain comes from an "if-fixed" trial, which
    timed settings that only a fault in the data rules out, or else from the cost model.
    """
    runner = tuning.runner
    cures = {remedy.cures: remedy.name for remedy in used_by(chosen)}
    as_if_fixed = None
    for trial in runner.log.trials:
        if trial.purpose == "if-fixed" and trial.ok:
            as_if_fixed = runner.projection_of(trial)
    # That trial had the stand-in step, so it is compared with the forecast, and not with real steps.
    run_seconds = None
    if runner.forecast:
        run_seconds = runner.forecast.seconds(chosen)

    for finding in runner.constraints.findings:
        if finding.code in cures and finding.code in tuning.workload.curable:
            cured = f"The snippet cures this ({cures[finding.code]}), and passed the same check."
            yield replace(finding, message=f"{finding.message} {cured}")
            continue
        is_about_data = table.kind_of(finding).is_about_data
        if as_if_fixed and run_seconds and is_about_data and finding.rules_out(as_if_fixed.settings):
            yield replace(finding, speedup_if_fixed=run_seconds / as_if_fixed.projected_seconds)
        elif finding.bans and table.kind_of(finding).may_be_allowed:
            yield replace(finding, speedup_if_fixed=_predicted_gain_without(finding, tuning, chosen))
        else:
            yield finding


def _predicted_gain_without(lifted: Finding, tuning: LoaderTuning, chosen: Settings) -> float | None:
    """Returns how many times faster the run is predicted to be if the problem `lifted` were fixed.

    It compares the chosen settings with the best of those that only this problem rules out. The result is
    None if there are none, or if there is no cost model.
    """
    runner = tuning.runner
    constraints = runner.constraints
    if runner.forecast is None:
        return None
    others = [finding for finding in constraints.findings if finding is not lifted]

    def only_it_rules_out(settings: Settings) -> bool:
        """Returns True if the lifted finding is the only thing that rules these settings out."""
        if not lifted.rules_out(settings) or any(other.rules_out(settings) for other in others):
            return False
        return constraints.is_within_options(settings) and constraints.limit_on(settings) is None

    best = Candidates(runner.forecast, runner.space, only_it_rules_out).leader()
    if best is None:
        return None
    # Speed-ups would help both sides alike, and the candidates have none.
    return runner.forecast.seconds(without_speed_ups(chosen)) / best.projected_seconds


def _slow_starts_and_shutdowns(tuning: LoaderTuning, chosen: Settings) -> Iterator[Finding]:
    """Yields a finding if workers were seen to be slow to stop, and one if they were slow to start."""
    log = tuning.runner.log
    is_a_mac = tuning.machine.rules_of == "darwin"
    slow_shutdown = failures.slow_shutdown(log.trials, log.starts, log.workload, is_a_mac)
    if slow_shutdown:
        yield slow_shutdown
    slow_start = failures.slow_start(log.starts, _context_of(chosen, tuning), wraps(chosen))
    if slow_start:
        yield slow_start


def _context_of(settings: Settings, tuning: LoaderTuning) -> Context:
    """Returns the start method that these settings have, or would have with workers."""
    return settings.multiprocessing_context or tuning.runner.space.contexts[0]


def _limits(tuning: LoaderTuning, chosen: Settings) -> Iterator[Finding]:
    """Yields the findings about memory and open files that matter to this user.

    A limit is shown only if it rules out the user's own settings, or twice the recommended workers. There is
    also a finding if forked workers would copy many of the dataset's Python objects.
    """
    constraints = tuning.runner.constraints
    doubled = without_speed_ups(chosen).but(
        num_workers=max(2 * chosen.num_workers, 2), multiprocessing_context=_context_of(chosen, tuning)
    )
    limit = constraints.limit_on(tuning.baseline)
    if limit:
        yield replace(limit, level="problem")
    elif constraints.is_within_options(doubled):
        limit = constraints.limit_on(doubled) or constraints.limit_on(doubled.but(remedies=()))
        if limit and all(finding.code != limit.code for finding in constraints.findings):
            yield replace(limit, bans=())

    lacks_memory_for_workers = chosen.num_workers == 0 and limit is not None and MEMORY_LIMIT.matches(limit)
    with_workers = chosen
    if lacks_memory_for_workers:
        with_workers = doubled
    copied = memory.copied_objects(with_workers, tuning.workload, tuning.runner.log.trials)
    if copied:
        yield copied


def _about_real_steps(tuning: LoaderTuning, decision: Decision) -> Iterator[Finding]:
    """Yields a note if the settings that looked fastest were not confirmed in the script's own loop.

    The search ranks settings with a simulated training step. Its favourite, and a few others, are then timed
    against the user's own on the script's real steps, in the `race`. The note says that they failed there,
    gained nothing for sure, or were never timed there. The `challenger` is the best of them.
    """
    race = tuning.race
    if race is None or not race.wants_real_steps or not race.has_a_favourite:
        return
    favourite = race.contenders[0]
    promise = f"With a stand-in step, {favourite} looked faster."
    gain = race.gain_of(decision.challenger or race.challenger)
    if favourite in race.failed and decision.settings != favourite:
        why = scrub(race.failed[favourite], tuning.secrets)
        yield LOST_ON_REAL_STEPS.finding(
            f"{promise} In the script's own loop it failed ({why}), so it was dropped."
        )
    elif gain and gain.real_steps:
        if decision.reason is Reason.LOST_ON_REAL_STEPS:
            best = "it"
            if decision.challenger != favourite:
                best = f"even the best ({decision.challenger})"
            yield LOST_ON_REAL_STEPS.finding(
                f"{promise} On the script's own steps {best} ran at {gain.ratio:.2f}× your speed"
                f" ({gain.low:.2f}× to {gain.high:.2f}×), which is no sure gain, so it was dropped."
            )
    elif not race.real_estimates():
        why = scrub(race.why_no_real_steps, tuning.secrets)
        untimed = f"was not timed on the script's own steps: {why}."
        if decision.settings and decision.settings == decision.challenger:
            yield GAIN_PROJECTED.finding(f"The gain {untimed}")
        elif decision.challenger not in (None, tuning.baseline):
            doubt = f"Other settings ({decision.challenger}) may be a little faster."
            yield GAIN_PROJECTED.finding(f"{doubt} That {untimed}{_how_to_settle_it(why)}")


def _how_to_settle_it(why_no_real_steps: str) -> str:
    """Returns advice on how to get settings timed in the script's own loop, or "" if nothing helps.

    `why_no_real_steps` is the reason that they were not. The advice begins with a space, to follow that
    reason.
    """
    if why_no_real_steps.startswith(TOO_FEW_STEPS):
        return " To settle it, tune with more data."
    if why_no_real_steps == NO_TIME_LEFT:
        return " To settle it, give more time with --budget."
    return ""


def _bottleneck(tuning: LoaderTuning, chosen: Settings) -> Iterator[Finding]:
    """Yields the finding that names what limits the chosen settings, with what a profile has shown."""
    facts = facts_about(chosen, tuning.runner, tuning.race)
    if facts is None:
        return
    limit = bottleneck.explain(facts)
    if limit:
        yield bottleneck.with_details(limit, tuning.time_spent, tuning.workload)
