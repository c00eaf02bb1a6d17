"""Tests what the short measurements find in real processes, and tunes jobs of a realistic size."""

import os
import subprocess
import sys
import uuid

import pytest
import torch
from helpers import codes, linux_only, live, tuned

from loadertune.checks.judging import memory
from loadertune.results import Settings
from loadertune.search.costs import trial_length
from loadertune.supervisor.decide import decide
from loadertune.trial.timing.consumer import consume

pytestmark = linux_only
FORK = {"contexts": ("fork",)}
TWO = Settings(2, "fork")


@pytest.mark.usefixtures("quick_starts")
def test_a_slow_batchs_cost_is_estimated_from_a_few_samples_and_split_into_cpu_and_waiting():
    with live("life_size:Clips", batch_size=128, **FORK) as run:
        calibration = run.calibrate()
        cost = run.runner.forecast.model.costs.cold
    assert sum(fetch.samples for fetch in calibration.fetches) < 64
    most_of_a_batchs_sleep = 0.8 * 128 * 0.08
    assert cost.seconds >= cost.storage_wait
    assert cost.storage_wait > most_of_a_batchs_sleep
    assert 10 * cost.cpu < most_of_a_batchs_sleep


@pytest.mark.usefixtures("quick_starts")
def test_a_streams_warm_up_and_its_shards_are_found():
    with live("life_size:ShuffledShards(shards=12, buffer=300)", **FORK) as run:
        run.calibrate()
        assert run.log.workload.shards == 12
        assert run.runner.forecast.model.costs.warm_up > 1


@pytest.mark.usefixtures("quick_starts")
def test_checked_settings_are_recommended_before_any_trial_and_unchecked_ones_never():
    with live("life_size:Clips", batch_size=128, step_time=0.4, **FORK) as run:
        run.calibrate()
        assert decide([run.tuning]).settings_for(run.tuning) == Settings()
        run.checks.check_first_start_method()
        run.checks.take_reference()
        chosen = decide([run.tuning]).settings_for(run.tuning)
        assert 26 <= chosen.num_workers <= 52
        assert run.log.trials == []
        assert run.runner.forecast.estimate(chosen).predicted


@pytest.mark.usefixtures("quick_starts")
def test_a_cache_on_disk_is_noticed_and_trials_read_cold(tmp_path):
    with live(f"sized:Files({str(tmp_path)!r})", epochs=3, **FORK) as run:
        run.calibrate()
        assert run.log.workload.shared_cache == "fits"
        for settings in (TWO, Settings()):
            cold, *warm = run.measure(settings, "search").epochs
            assert [epoch.replayed for epoch in (cold, *warm)] == [False, True]
            assert run.runner.forecast.measured[settings].projected_seconds > 60 / 2 * 0.9


@pytest.mark.usefixtures("quick_starts")
def test_a_cache_in_each_process_is_not_taken_for_a_shared_one():
    with live("workloads:Cached", **FORK) as run:
        run.calibrate()
        assert run.log.workload.shared_cache is None


@pytest.mark.long
def test_no_trial_in_any_process_reads_what_another_has_read(tmp_path):
    with live(f"sized:Logged({str(tmp_path / 'log')!r})", **FORK) as run:
        for settings in (TWO, Settings(), TWO):
            run.measure(settings, "search")
    read = (tmp_path / "log").read_text().split()
    assert len(read) == len(set(read))
    assert len(read) > 3 * 32


@pytest.mark.usefixtures("quick_starts")
def test_a_samplers_cost_is_measured_once_and_kept_out_of_trials():
    with live("sized:slow_sampler", epochs=4, **FORK) as run:
        run.measure(Settings(), "search")
        first_epoch = run.log.trials[0].epochs[0]
        assert run.log.workload.sampler == "Thinks"
        assert run.log.workload.shuffle_seconds >= 1
        assert first_epoch.first_batch < 1
        assert run.runner.forecast.measured[Settings()].projected_seconds > 4


@pytest.mark.usefixtures("quick_starts")
def test_a_samplers_cost_for_each_batch_is_a_floor_that_no_worker_lowers():
    with live("sized:slow_batches", epochs=1, **FORK) as run:
        run.calibrate()
        assert run.runner.forecast.model.costs.cold.seconds >= 16 * 0.005
        run.measure(Settings(8, "fork"), "search")
        assert run.runner.forecast.measured[Settings(8, "fork")].projected_seconds >= 1000 * 0.03


@pytest.mark.usefixtures("quick_starts")
def test_data_sorted_by_length_is_sampled_from_all_over_the_epoch():
    with live("sized:SortedByLength", shuffle=False, **FORK) as run:
        run.calibrate()
        assert run.log.workload.drifts
        assert run.runner.forecast.model.costs.cold.seconds > 32 * 0.015


@pytest.mark.long
def test_workers_that_are_slow_to_start_are_reused_by_trials_that_need_no_more(monkeypatch):
    monkeypatch.setattr(trial_length, "COSTLY_START", 0.0)
    with live("workloads:Remote(256)", **FORK) as run:
        run.calibrate()
        trials = [run.measure(Settings(n, "fork", True), "search") for n in (4, 1, 4, 5)]
    assert [trial.reused_workers for trial in trials] == [False, True, True, False]
    assert [trial.epochs[0].marks[0][0] for trial in trials] == [4, 1, 4, 5]
    # This epoch is so slow that only one of the four workers can have made its batches.
    of_one_worker = trials[1].epochs[0]
    assert of_one_worker.seconds >= of_one_worker.batches * 32 * 0.005


@pytest.mark.usefixtures("quick_starts")
def test_a_long_step_is_not_slept_through():
    with live("workloads:Remote(256)", step_time=30, epochs=1, **FORK) as run:
        run.calibrate()
        assert run.measure(TWO, "search").wall_seconds < 30
        assert run.runner.forecast.measured[TWO].projected_seconds == pytest.approx(240, rel=0.02)


@pytest.mark.long
def test_a_stream_cut_short_is_not_blamed_for_its_shutdown():
    with live("sized:HoldsAThread", **FORK) as run:
        assert not run.calibrate().start.stalled
        trial = run.measure(TWO, "search")
        assert trial.stalled_workers == 0
        assert trial.epochs[-1].shutdown < 5


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs in_order")
@pytest.mark.usefixtures("quick_starts")
def test_a_trial_is_in_order_unless_its_settings_say_otherwise():
    with live("sized:out_of_order", epochs=1, **FORK) as run:
        assert not run.log.workload.baseline.in_order
        assert run.measure(TWO, "search").epochs[0].first_batch >= 0.5


def test_the_consumer_maps_every_page_of_a_shared_batch():
    import resource

    loader = torch.utils.data.DataLoader(
        [{"image": torch.ones(1 << 22)}], num_workers=1, multiprocessing_context="fork"
    )
    (batch,) = loader
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    consume(batch, None)
    during = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    batch["image"].numpy().max()
    after = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    faults_in_the_consumer = during - before
    faults_in_a_later_read = after - during
    assert faults_in_the_consumer > 4 * faults_in_a_later_read


@pytest.mark.parametrize(
    ("target", "packing"),
    [("life_size:Names(400_000)", "encoded"), ("workloads:Annotations(400_000)", "pickled")],
)
@pytest.mark.long
def test_python_objects_that_workers_would_copy_are_measured_and_named(target, packing):
    with live(target, **FORK) as run:
        workload = run.log.workload
    assert workload.residence.python_objects > 0.7 * workload.residence.dataset
    with_one = memory.footprint(Settings(1, "fork", True), workload, [], "linux")
    with_eight = memory.footprint(Settings(8, "fork", True), workload, [], "linux")
    assert with_eight.memory - with_one.memory > 7 * workload.residence.python_objects
    finding = memory.copied_objects(Settings(8, "fork", True), workload, [])
    assert f"`{workload.residence.container}`" in finding.message
    assert packing in finding.message


@pytest.mark.long
def test_a_busy_machine_is_named_and_kept_in_the_result(tmp_path):
    source = """
class Sums:
    def __len__(self):
        return 256
    def __getitem__(self, index):
        return sum(range(200_000))
"""
    (tmp_path / "sums.py").write_text(source)
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * os.cpu_count())]
    try:
        _, result = tuned(tmp_path, "sums:Sums", "--contexts", "fork", cwd=tmp_path)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert "busy-machine" in {finding.code for finding in result.findings}
    assert result.machine.busy_cpus > 0
    assert "limited-by-storage" not in codes(result)


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "fewest", "most", "code"),
    [
        ("life_size:Clips --batch-size 128 --step-time 400ms", 26, 52, "limited-by-step"),
        ("life_size:ShuffledShards --batch-size 64 --step-time 30ms", 10, 20, "limited-by-step"),
        ("slow_imports:Catalogue --step-time 40ms --like windows", 7, 14, "slow-start"),
        ("life_size:ColdFiles('{new}') --no-shuffle --epochs 1 --budget 30s", 16, 128, "cold-reads"),
        ("life_size:Names --max-workers 8", 8, 8, "copied-objects"),
        ("life_size:weighted --max-workers 4", 4, 4, "slow-sampler"),
    ],
    ids=["Clips", "ShuffledShards", "Catalogue", "ColdFiles", "Names", "weighted"],
)
def test_a_job_of_realistic_size_gets_a_fitting_worker_count_and_its_finding(
    command, fewest, most, code, tmp_path, scratch
):
    arguments = command.format(new=uuid.uuid4().hex).split()
    _, result = tuned(tmp_path, *arguments, TMPDIR=str(scratch))
    assert fewest <= result.recommendation.settings.num_workers <= most
    assert code in codes(result)
