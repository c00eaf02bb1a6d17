"""The order of a tuning's stages, and what each leaves behind, on simulated machines."""

import pytest
from simulated import answer, finding_codes, on, requests_of, timed
from simulation import Load

from loadertune import LoadertuneError
from loadertune.protocol.messages import Build, Calibrate, Measure, Read
from loadertune.results import Ban, Failure, Settings, Trial


def is_forked(settings):
    return settings.multiprocessing_context == "fork"


def loading_requests(machine):
    """Returns the requests that loaded any data, in the order in which they were sent."""
    return requests_of(machine, Calibrate | Read | Measure)


def test_the_data_is_checked_before_the_first_trial():
    machine = on("decode", 8)
    machine.tune()
    kinds = [type(request) for request in loading_requests(machine)]
    assert kinds[0] is Calibrate
    assert kinds.index(Read) < kinds.index(Measure)


def test_a_dataset_that_is_slow_to_build_is_forked_then_pickled_then_read():
    machine = on("decode", 8)
    machine.loaders[0].build_seconds = 40
    result = machine.tune()
    order = ["fork", "spawn", None]
    *requests, last = loading_requests(machine)
    assert last.after_a_read  # This one check forks late on purpose.
    places = [order.index(request.settings.multiprocessing_context) for request in requests]
    assert places == sorted(places)
    assert set(places) == {0, 1, 2}
    assert len(requests_of(machine, Build)) == 1
    assert answer(result).num_workers == 8
    assert result.data_check == "passed"


def test_a_start_method_that_changes_the_data_gives_way_to_one_that_does_not():
    machine = on("decode", 8)
    machine.loaders[0].changes_the_data = is_forked
    result = machine.tune()
    assert "samples-differ" in finding_codes(result)
    assert answer(result).multiprocessing_context in ("forkserver", "spawn")
    assert answer(result).num_workers >= 6


def test_workers_that_change_the_data_are_timed_to_show_what_a_fix_would_gain():
    machine = on("decode", 8)
    machine.loaders[0].changes_the_data = lambda settings: settings.num_workers > 0
    result = machine.tune()
    assert answer(result) == Settings()
    speedups = [finding.speedup_if_fixed for finding in result.findings if finding.speedup_if_fixed]
    assert speedups[0] == pytest.approx(8, rel=0.15)


def test_own_settings_that_change_the_data_are_replaced_though_they_are_faster():
    machine = on("decode", 8, own_settings=Settings(8, "fork"))
    machine.loaders[0].changes_the_data = lambda settings: settings.num_workers > 0
    result = machine.tune()
    assert answer(result) == Settings()
    assert result.gain.ratio < 0.2


def test_an_allowed_finding_rules_nothing_out_and_leaves_the_data_unverified():
    machine = on("decode", 8)
    machine.loaders[0].changes_the_data = lambda settings: settings.num_workers > 0
    result = machine.tune(allow=("samples-differ",))
    assert answer(result).num_workers >= 6
    assert result.data_check == "unverified"


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("requests_before", range(1, 12))
def test_ctrl_c_at_any_moment_gives_only_settings_whose_data_is_right(requests_before, is_faulty):
    machine = on(Load(cpu=0.05, batches=300), 4)
    loader = machine.loaders[0]
    loader.changes_the_data = lambda settings: is_faulty and is_forked(settings)

    def press_ctrl_c(request):
        if len(machine.requests) > requests_before:
            raise KeyboardInterrupt

    machine.before_a_request = press_ctrl_c
    result = machine.tune()
    assert result.interrupted
    assert not loader.changes_the_data(answer(result))


def test_checked_settings_are_recommended_before_any_trial():
    machine = on("ten seconds a batch", 64)

    def press_ctrl_c(request):
        if isinstance(request, Measure):
            raise KeyboardInterrupt

    machine.before_a_request = press_ctrl_c
    result = machine.tune()
    assert timed(result) == []
    assert 25 <= answer(result).num_workers <= 38
    assert result.estimate_of(answer(result)).predicted


@pytest.mark.parametrize("budget", [1, 3, 10, 30])
@pytest.mark.parametrize("name", ["decode", "ten seconds a batch"])
def test_a_given_budget_is_never_passed(name, budget):
    assert on(name, 8).tune(budget=budget).tuning_seconds <= budget + 1e-6


def test_it_is_an_error_if_nothing_may_load_the_data():
    with pytest.raises(LoadertuneError, match="No setting could load the data"):
        on("decode", 4, bans=[Ban(min_workers=0)]).tune()


def test_a_device_that_fills_up_starts_the_tuning_again_without_it():
    machine = on(Load(cpu=0.02, batches=300, pin_gain=0.004), 4)
    loader = machine.loaders[0]

    def measure(request):
        if requests_of(machine, Build)[-1].options.device != "cpu":
            return Trial(request.settings, failure=Failure("device-busy", "cuda:0 is full"))
        return loader.bench.measure(request)

    loader.measure = measure
    result = machine.tune()
    assert result.findings[0].code == "device-busy"
    assert all(trial.ok for trial in result.trials)
    assert answer(result).num_workers > 1
