"""Extra code is in the answer only where it gains a tenth over the best keywords, which were timed."""

import random
from dataclasses import replace

import pytest
from simulated import answer, loader_of, press_ctrl_c, timed
from simulated_machine import SimulatedMachine
from simulation import Load

from loadertune.checks.judging import data
from loadertune.remedies import REMEDIES
from loadertune.report import files
from loadertune.report.extra_code import gain_over_keywords
from loadertune.results import Ban, BatchShape, Epoch, Finding, Settings, Trial, Usage

FORK = ("fork",)
LARGE = BatchShape(80 << 20, 80 << 20, 1, 0)
DECODING = Load(cpu=0.15, send=0.005, receive=0.005, batches=100)


def loader_with(shares_left, load=DECODING, **about_the_loader):
    """Returns a loader on which each remedy in `shares_left` cuts a batch's CPU time to that share."""
    loader = loader_of(load, 4, batch=LARGE, **about_the_loader)
    loader.remedy_effects = {name: {"cpu": share * load.cpu} for name, share in shares_left.items()}
    return loader


def machine_with(shares_left, **about_the_loader):
    """Returns a machine that can only fork, with one loader from `loader_with`."""
    return SimulatedMachine(loader_with(shares_left, **about_the_loader), contexts=FORK)


def assert_that_any_code_gains_a_tenth(result):
    """Asserts that the answer has no remedy, or is 1.1 times as fast as the best plain keywords."""
    if not answer(result).remedies:
        assert result.keywords_only is None
        return
    assert not result.keywords_only.settings.remedies
    assert gain_over_keywords(result) >= 1.1


@pytest.mark.parametrize(("share_left", "remedies"), [(0.93, ()), (0.7, ("reused-buffers",))])
def test_code_is_printed_only_for_a_gain_of_a_tenth(share_left, remedies):
    result = machine_with({"reused-buffers": share_left}, noise=0.005).tune()
    assert answer(result).remedies == remedies
    assert answer(result).num_workers >= 3


def test_the_best_keywords_are_timed_beside_the_code():
    result = machine_with({"reused-buffers": 0.5}).tune()
    assert result.keywords_only.settings in timed(result)
    assert result.keywords_only.settings.num_workers >= 3


MANY_SEEDS = [pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 200)]


@pytest.mark.parametrize("seed", [*range(6), *MANY_SEEDS])
def test_whatever_the_sampler_and_the_noise_code_gains_a_tenth(seed):
    draw = random.Random(seed)
    shares_left = {name: draw.uniform(0.6, 1.0) for name in ("reused-buffers", "kept-memory")}
    machine = machine_with(shares_left, seed=seed, noise=draw.choice([0.01, 0.1]))
    result = machine.tune(sampler=["structured", "tpe", "grid"][seed % 3])
    assert_that_any_code_gains_a_tenth(result)
    if result.keywords_only is not None:
        assert result.keywords_only.settings in timed(result)


@pytest.mark.parametrize("at_request", range(6, 18, 2))
def test_code_must_gain_a_tenth_after_ctrl_c_too(at_request):
    machine = machine_with({"reused-buffers": 0.8})
    press_ctrl_c(machine, at_request)
    assert_that_any_code_gains_a_tenth(machine.tune())


def test_code_must_gain_a_tenth_in_a_resumed_study_too(tmp_path):
    interrupted = machine_with({"reused-buffers": 0.93}, noise=0.005)
    press_ctrl_c(interrupted, 10)
    interrupted.tune(study=tmp_path / "study.db")
    result = machine_with({"reused-buffers": 0.93}, noise=0.005).tune(study=tmp_path / "study.db")
    assert any(settings.remedies for settings in timed(result))
    assert answer(result).remedies == ()


def test_a_gain_of_nearly_a_tenth_is_timed_again():
    result = machine_with({"reused-buffers": 0.89}, noise=0.01).tune()
    repeated = timed(result, "confirm")
    assert any(settings.remedies for settings in repeated)
    assert any(not settings.remedies for settings in repeated)


def test_a_remedy_that_adds_little_to_another_is_left_out():
    machine = machine_with({"kept-memory": 0.5, "reused-buffers": 0.48}, noise=0.005)
    assert len(answer(machine.tune()).remedies) == 1


@pytest.mark.parametrize(("step", "remedies"), [(0.0, ("reseed",)), (2.0, ())])
def test_a_cure_must_beat_the_keywords_that_are_safe_without_it(monkeypatch, step, remedies):
    monkeypatch.setattr(data, "curable", lambda findings: ["repeated-randomness"])
    loader = loader_with({}, replace(DECODING, step=step))
    loader.findings = (Finding("repeated-randomness", "It repeats.", bans=(Ban(unless_remedy="reseed"),)),)
    result = SimulatedMachine(loader, contexts=FORK).tune()
    assert answer(result).remedies == remedies


@pytest.mark.parametrize(("epoch_end", "remedies"), [(0.0, ("reused-buffers",)), (30.0, ())])
def test_code_must_shorten_a_scripts_whole_run(epoch_end, remedies):
    machine = machine_with({"reused-buffers": 0.6}, load=replace(DECODING, step=0.005))
    result = machine.run(outside={"epoch_ends": (epoch_end, epoch_end)})
    assert answer(result).remedies == remedies
    assert answer(result).num_workers >= 3
    assert result.gain.real_steps


def test_the_best_keywords_race_on_a_scripts_own_steps():
    result = machine_with({"reused-buffers": 0.6}, load=replace(DECODING, step=0.005)).run()
    assert result.estimate_of(result.keywords_only.settings).real_steps
    assert result.whole_run.keywords_only_seconds == pytest.approx(result.keywords_only.projected_seconds)


def test_code_that_gains_only_beside_the_stand_in_leaves_the_keywords():
    loader = loader_with({"reused-buffers": 0.6}, replace(DECODING, step=0.005))
    on_real_steps = loader.real_batch_seconds
    loader.real_batch_seconds = lambda settings: on_real_steps(settings.but(remedies=()))
    result = SimulatedMachine(loader, contexts=FORK).run()
    assert answer(result).remedies == ()
    assert answer(result).num_workers >= 3
    assert result.gain.real_steps


def test_a_file_that_was_saved_without_the_keywords_gets_them(tmp_path):
    result = machine_with({"reused-buffers": 0.6}, load=replace(DECODING, step=0.005)).run()
    older_run = replace(result.whole_run, keywords_only_seconds=None)
    files.save(replace(result, keywords_only=None, whole_run=older_run), tmp_path / "older.json")
    loaded = files.load(tmp_path / "older.json")
    assert loaded.keywords_only == result.keywords_only
    assert loaded.whole_run.keywords_only_seconds == pytest.approx(result.whole_run.keywords_only_seconds)


@pytest.mark.parametrize(
    ("threads", "facts", "is_offered"),
    [
        ("1", {}, False),
        ("4", {}, True),
        ("1", {"thread_controls": ("cv2",)}, True),
        ("1", {"threaded": True}, True),
    ],
)
def test_one_thread_is_not_offered_where_workers_have_one_already(monkeypatch, threads, facts, is_offered):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    tuning = machine_with({}, **facts).set_up()
    assert tuning.allows(Settings(2, "fork", remedies=("one-thread",))) is is_offered


@pytest.mark.parametrize(("cpu_in_process", "is_shown"), [(0.2, True), (1.0, False), (None, False)])
def test_one_thread_is_tried_only_if_workers_take_more_cpu_than_a_trial_without(cpu_in_process, is_shown):
    epochs = (Epoch(0, 0.1, (), 10, 1, 0, True),)
    with_workers = Trial(Settings(2, "fork"), epochs=epochs, usage=Usage(0, 0, 0.01, 1.0, 10, 1))
    in_process = None
    if cpu_in_process is not None:
        in_process = Trial(Settings(), epochs=epochs, usage=Usage(0, 0, cpu_in_process, 0, 10, 1))
    assert REMEDIES["one-thread"].symptom_shows_in(with_workers, in_process) is is_shown
