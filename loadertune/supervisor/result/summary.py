"""Turns a loader's measurements and the decision into a result. It decides nothing itself."""

from dataclasses import replace

from loadertune.answer.snippet import choice_of
from loadertune.checks.judging import data, memory
from loadertune.errors import LoadertuneError
from loadertune.findings import table
from loadertune.privacy import scrubbed_finding
from loadertune.remedies import could_change_the_data
from loadertune.results import SCHEMA, Estimate, Failure, Gain, Node, Result, Settings
from loadertune.search.racing.race import best_known_gain
from loadertune.supervisor.decide import Decision
from loadertune.supervisor.loader_tuning import LoaderTuning
from loadertune.supervisor.result import bottleneck
from loadertune.supervisor.result.findings import findings_about
from loadertune.version import VERSION


def require_eligible(tuning: LoaderTuning, settings: Settings) -> None:
    """Raises an error with every reason if these final settings are ruled out.

    The decision falls back on no workers, so this happens only if nothing at all could load the data.
    """
    if tuning.allows(settings):
        return
    lines = ["No setting could load the data."]
    for finding in tuning.runner.constraints.findings:
        if finding.bans:
            lines.append(finding.message)
        if finding.bans and finding.fix:
            lines.append(finding.fix)
    raise LoadertuneError("\n".join(lines), exit_code=1)


def result_of(tuning: LoaderTuning, decision: Decision, interrupted: bool) -> Result:
    """Returns one loader's result: the recommended settings, their gain, the findings and all timings.

    It decides nothing, and raises if the decided settings are ruled out. If the final comparison (the `race`)
    ran in a script's own training loop, the description of the run comes from there.
    """
    runner = tuning.runner
    workload = tuning.workload
    if tuning.race and tuning.race.real_estimates():
        workload = tuning.race.workload
    settings = decision.settings_for(tuning)
    require_eligible(tuning, settings)

    keywords = decision.keywords_only.get(tuning)
    choices = [settings]
    if keywords:
        choices.append(keywords)
    estimates = _estimates(tuning, choices)
    seconds = {estimate.settings: estimate.projected_seconds for estimate in estimates}
    machine = replace(tuning.machine, busy_cpus=round(runner.backend.busy_cpus(), 1))
    doubt = _doubt_about_the_data(tuning, settings, interrupted)
    findings = findings_about(tuning, decision, machine, seconds.get(settings), doubt, interrupted)
    failures = _failures(tuning)

    trials = list(runner.log.trials)
    if tuning.race:
        trials += tuning.race.real_turns
    gain = None
    if tuning.baseline in seconds:
        gain = _gain(tuning, settings)
    sizing: tuple[tuple[float, int], ...] = ()
    if not workload.step_seconds:
        sizing = bottleneck.sizing(estimates)
    nodes: tuple[Node, ...] = ()
    if workload.ranks > 1:
        nodes = runner.constraints.nodes
    keywords_only = None
    if keywords:
        keywords_only = choice_of(keywords, workload, seconds.get(keywords))
    return Result(
        schema=SCHEMA,
        version=VERSION,
        machine=machine,
        workload=workload,
        baseline=choice_of(tuning.baseline, workload, seconds.get(tuning.baseline)),
        recommendation=choice_of(settings, workload, seconds.get(settings)),
        gain=gain,
        findings=tuple(scrubbed_finding(finding, failures, tuning.secrets) for finding in findings),
        estimates=tuple(estimates),
        trials=tuple(trials),
        sizing=sizing,
        data_check="unverified" if doubt else "passed",
        tuning_seconds=runner.budget.spent,
        check_seconds=tuning.checks.seconds,
        interrupted=interrupted,
        nodes=nodes,
        calibrations=tuple(runner.log.calibrations),
        keywords_only=keywords_only,
    )


def _estimates(tuning: LoaderTuning, choices: list[Settings]) -> list[Estimate]:
    """Returns the rows of the result's table: the run's time and memory for all settings that were timed.

    The `choices`, the user's own settings and each start method get a predicted row if they were not timed. A
    time from a script's own training loop takes the place of one with a simulated step.
    """
    log = tuning.runner.log
    forecast = tuning.runner.forecast
    if forecast is None:
        return []
    on_real_steps = {}
    if tuning.race:
        on_real_steps = tuning.race.real_estimates()
    shown = [*forecast.measured, *on_real_steps, *choices]
    shown += [start.settings for start in log.starts if not start.settings.remedies]
    if _could_run(tuning, tuning.baseline):
        shown.append(tuning.baseline)

    estimates = []
    for settings in dict.fromkeys(shown):
        if settings in log.failed and settings not in forecast.measured:
            continue
        estimate = on_real_steps.get(settings) or forecast.estimate(settings)
        footprint = memory.footprint(settings, log.workload, log.trials, tuning.machine.rules_of)
        estimates.append(replace(estimate, eligible=tuning.allows(settings), memory_bytes=footprint.memory))
    return estimates


def _could_run(tuning: LoaderTuning, settings: Settings) -> bool:
    """Returns True if nothing rules these settings out, or if a problem that `--allow` can accept does.

    Such a problem changes the data but is no failure to run, so a time for these settings still makes sense.
    """
    for finding in tuning.runner.constraints.findings:
        if table.kind_of(finding).may_be_allowed and finding.rules_out(settings):
            return True
    return tuning.allows(settings)


def _gain(tuning: LoaderTuning, chosen: Settings) -> Gain | None:
    """Returns how many times faster the chosen settings are than the user's own, or None if unstated.

    If the user's own settings are ruled out, a gain is stated only where they were really timed.
    """
    forecast = tuning.runner.forecast
    if forecast is None or chosen == tuning.baseline:
        return None
    if tuning.baseline not in forecast.measured and not tuning.allows(tuning.baseline):
        return None
    return best_known_gain(tuning.runner, tuning.race, chosen)


def _doubt_about_the_data(tuning: LoaderTuning, chosen: Settings, interrupted: bool) -> str | None:
    """Returns why the data of the chosen settings counts as unverified, or None if it passed the checks."""
    for finding in tuning.runner.constraints.findings:
        if chosen.num_workers > 0 and finding.code in tuning.options.allow:
            return f"{finding.code} was found, and allowed"
    evidence = tuning.checks.evidence
    workload = tuning.workload
    if chosen.num_workers == 1 and not workload.stream and evidence.reading_of(chosen, workload) is None:
        # The decision counts a check with several workers as one of a single worker too.
        chosen = chosen.but(num_workers=2)
    was_compared = bool(evidence.references) and evidence.reading_of(chosen, workload) is not None
    if interrupted and could_change_the_data(chosen) and not was_compared:
        return "the tuning had not yet compared the data with in-process loading"
    return data.doubt_about(chosen, evidence, workload)


def _failures(tuning: LoaderTuning) -> list[Failure]:
    """Returns the failure of every timing and every data check that failed.

    Their errors are needed to remove credentials from the messages that quote them.
    """
    evidence = tuning.checks.evidence
    failures = [trial.failure for trial in tuning.runner.log.trials]
    failures += [reading.failure for reading in (*evidence.readings, *evidence.references)]
    return [failure for failure in failures if failure]
