"""Tests scripts with several loaders on simulated machines. Each source line gets one answer."""

import pytest
from simulated import answer, finding_codes, loader_of, requests_of
from simulated_machine import SimulatedMachine
from simulation import Load

from loadertune.protocol.messages import Build
from loadertune.results import Ban, BatchShape, Settings

SLOW = Load(cpu=0.002, read=0.2, step=0.01, batches=200)
ONE_LINE = (1, 1)  # These are the line numbers of two loaders that one line builds.


def machine_with(second, **about_the_machine):
    """Return a simulated machine whose script has a slow training loader, and then this second loader."""
    return SimulatedMachine(loader_of(SLOW, 16), second, contexts=("fork",), **about_the_machine)


def answers(result):
    """Return the recommended settings of each of a script's loaders, with the training loader's first."""
    return [answer(result), *map(answer, result.other_loaders)]


def test_loaders_on_lines_of_their_own_get_answers_of_their_own():
    training, validation = answers(machine_with(loader_of("in memory", 16)).run())
    assert training.num_workers >= 16
    assert validation == Settings()


def test_loaders_on_one_line_share_an_answer():
    training, validation = answers(machine_with(loader_of(SLOW, 16)).run(ONE_LINE))
    assert training == validation
    assert training.num_workers >= 16


@pytest.mark.parametrize(("ban", "workers"), [(Ban(min_workers=2), 1), (Ban(), 0)])
def test_one_line_respects_each_loaders_findings(ban, workers):
    result = machine_with(loader_of(SLOW, 16, bans=[ban])).run(ONE_LINE)
    assert [settings.num_workers for settings in answers(result)] == [workers, workers]


def test_one_line_gets_no_workers_if_they_change_either_loaders_data():
    faulty = loader_of(SLOW, 16)
    faulty.changes_the_data = lambda settings: settings.num_workers > 0
    assert answers(machine_with(faulty).run(ONE_LINE)) == [Settings(), Settings()]


def test_one_line_must_fit_in_memory_with_all_its_loaders():
    def workers_with(loaders):
        large = [loader_of(SLOW, 16, batch=BatchShape(1 << 30, 1 << 30, 1)) for _ in range(loaders)]
        machine = SimulatedMachine(*large, contexts=("fork",), memory=48 << 30)
        return answer(machine.run([1] * loaders, remedies=False)).num_workers

    assert workers_with(loaders=1) == 9
    assert workers_with(loaders=2) == 5


def test_a_line_stays_as_it_is_if_one_of_its_loaders_cannot_be_tuned():
    result = machine_with(loader_of(SLOW, 16, bans=[Ban(min_workers=0)])).run(ONE_LINE)
    assert answers(result) == [Settings()]
    assert "unsupported" in finding_codes(result)


def test_a_line_with_an_untunable_loader_gets_no_workers_if_its_own_are_ruled_out():
    unsafe = loader_of(SLOW, 16, own_settings=Settings(4, "fork"), bans=[Ban(min_workers=2)])
    untunable = loader_of(SLOW, 16, bans=[Ban(min_workers=0)])
    result = SimulatedMachine(unsafe, untunable, contexts=("fork",)).run(ONE_LINE)
    assert answers(result) == [Settings()]
    assert "gets no workers" in result.findings[0].message


@pytest.mark.parametrize(("lines", "keeps_its_answer"), [(ONE_LINE, False), ((1, 2), True)])
def test_ctrl_c_gives_no_answer_to_a_line_with_an_unchecked_loader(lines, keeps_its_answer):
    machine = machine_with(loader_of(SLOW, 16))

    def press_ctrl_c(request):
        if requests_of(machine, Build)[-1].options.target.tuned == 1:
            raise KeyboardInterrupt

    machine.before_a_request = press_ctrl_c
    result = machine.run(lines)
    assert result.interrupted
    assert (answer(result) != Settings()) is keeps_its_answer


@pytest.mark.parametrize("lines", [ONE_LINE, (1, 2)])
@pytest.mark.parametrize("budget", [15, 40])
def test_a_given_budget_covers_all_the_loaders(budget, lines):
    result = machine_with(loader_of(SLOW, 16)).run(lines, budget=budget)
    assert result.tuning_seconds <= budget + 1e-6
    assert answer(result).num_workers > 0
