"""What is worth measuring next, most valuable first. It is a pure function of the measurements so far."""

from collections.abc import Iterator
from dataclasses import dataclass

from loadertune.results import CONTEXTS, Estimate, Settings
from loadertune.search.alternatives import FEWER, Alternatives
from loadertune.search.bench import Filter, SearchSpace
from loadertune.search.candidates import Candidates
from loadertune.search.choice import NEGLIGIBLE_SECONDS, WORTH_A_TRIAL, choose, is_hidden
from loadertune.search.forecast import NEAR, Forecast
from loadertune.search.log import TrialLog
from loadertune.search.speed_ups import SpeedUps
from loadertune.search.trial_length import COSTLY_START

_UNSETTLED = 1.06  # a predicted gain that `--budget auto` extends for
_FAR_AHEAD = 1.4  # for a speed-up's promise, which is only hopeful
_CLIFF = 1.4  # a smaller gain, right beside a count that was timed, is only the fit's noise


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    why: str | None = None  # set where the answer is unsettled without it


class Planner:
    def __init__(self, log: TrialLog, forecast: Forecast, space: SearchSpace, allows: Filter) -> None:
        self._log, self._forecast, self._space, self._allows = log, forecast, space, allows
        most = {context: log.most_workers_to_try(context) for context in (None, *CONTEXTS)}
        self._candidates = Candidates(
            forecast, space, lambda s: s.num_workers <= most[s.multiprocessing_context] and allows(s)
        )

    def proposals(self) -> Iterator[Proposal]:
        for proposal in self._proposals():
            if not self._log.was_searched(proposal.settings) and self._allows(proposal.settings):
                yield proposal

    def _proposals(self) -> Iterator[Proposal]:
        baseline, forecast = self._log.workload.baseline, self._forecast
        own = Proposal(baseline, "time your own settings")
        if self._allows(baseline) and is_hidden(forecast.estimate(baseline), self._log.workload):
            yield own
            if baseline in forecast.measured:
                return
        leader = self._candidates.leader()
        if not (leader and self._would_lend_workers(leader.settings, baseline)):
            yield own
        chosen = choose([e for s, e in forecast.measured.items() if self._allows(s)], self._space)
        speed_ups = SpeedUps(forecast, self._space, self._allows)
        stacks = speed_ups.promising()
        yield from self._to_beat([leader, chosen], stacks, _FAR_AHEAD)  # the leader may then need no trial
        if leader and (chosen is None or self._could_replace(leader, chosen)):
            is_unsettled = chosen is None or leader.projected_seconds * _UNSETTLED < chosen.projected_seconds
            yield Proposal(leader.settings, f"confirm {leader.settings}" if is_unsettled else None)
        yield own
        if chosen:
            yield from self._to_beat([chosen], stacks, _UNSETTLED)
            if not is_hidden(chosen, self._log.workload):
                yield from map(Proposal, speed_ups.other_strengths(chosen))
            alternatives = Alternatives(self._log, forecast, self._space, self._allows, self._candidates)
            yield from map(Proposal, alternatives.of(chosen))

    def _to_beat(
        self, rivals: list[Estimate | None], stacks: list[Estimate], by: float
    ) -> Iterator[Proposal]:
        seconds = min((rival.projected_seconds for rival in rivals if rival), default=0.0)
        for stack in stacks:
            if by * stack.projected_seconds + NEGLIGIBLE_SECONDS < seconds:
                is_unsettled = _FAR_AHEAD * stack.projected_seconds < seconds
                yield Proposal(stack.settings, f"try {stack.settings}" if is_unsettled else None)

    def _would_lend_workers(self, leader: Settings, baseline: Settings) -> bool:
        """If the larger loader starts first, the smaller one can be timed on some of its workers."""
        is_costly = self._forecast.model.start_seconds(leader) > COSTLY_START
        return is_costly and leader.persistent_workers and 0 < baseline.num_workers < leader.num_workers

    def _could_replace(self, leader: Estimate, chosen: Estimate) -> bool:
        ours, theirs = leader.settings, chosen.settings
        gain = (chosen.projected_seconds - NEGLIGIBLE_SECONDS) / leader.projected_seconds
        if gain < _CLIFF and self._forecast.has_measured_between(ours, 1 / NEAR, NEAR):
            return False
        is_lighter = ours.num_workers <= FEWER * theirs.num_workers and theirs != self._log.workload.baseline
        could_tie = leader.projected_seconds < WORTH_A_TRIAL * chosen.projected_seconds
        return gain > WORTH_A_TRIAL or (is_lighter and could_tie)
