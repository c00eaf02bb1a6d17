"""Real trials in real trial processes: what they record, and what a fault costs."""

import pytest
from helpers import linux_only, live

from loadertune.protocol.messages import TrialLength
from loadertune.results import Settings

pytestmark = linux_only
TWO, THREE = Settings(2, "fork"), Settings(3, "fork")


def test_a_trial_times_its_parts_apart_and_reads_its_usage():
    with live("disguised:Mapped(int, 96)", epochs=2) as run:
        run.runner.length = lambda settings: TrialLength(5, 10, epochs=2)  # however slowly workers start
        for settings in (TWO, TWO.but(persistent_workers=True), Settings(1, "forkserver"), Settings()):
            trial = run.measure(settings, "search")
            assert {(epoch.batches, epoch.complete) for epoch in trial.epochs} == {(3, True)}
            assert len(trial.epochs) == 2 or settings == TWO  # a slow start is not paid twice
            assert all(0 < epoch.start <= epoch.first_batch <= epoch.seconds for epoch in trial.epochs)
            assert (trial.usage.worker_bytes > 0) == bool(settings.num_workers)
            assert trial.batch.shared_bytes == 32 * 8


@pytest.mark.parametrize(("target", "options"), [("disguised:Huge(10**9)", {}), ("hazards:Endless", {})])
@pytest.mark.usefixtures("quick_starts")
def test_a_long_epoch_is_sampled_in_whole_waves(target, options):
    with live(target, budget=20, **options) as run:
        first = run.measure(THREE, "search").epochs[0]
        assert (first.complete, first.batches % 3) == (False, 0)


@pytest.mark.usefixtures("quick_starts")
def test_a_run_cut_short_is_timed_as_a_whole_epoch():
    with live("hazards:Endless", batches=5, epochs=1) as run:
        (epoch,) = run.measure(TWO, "search").epochs
        assert (epoch.batches, epoch.complete) == (5, True)


@pytest.mark.usefixtures("quick_starts")
def test_forked_workers_never_inherit_an_in_process_read():
    with live("hazards:LazyHandle", batches=2) as run:
        run.measure(Settings(), "search")
        run.checks.verify(TWO)
        assert run.findings == []


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("deadlock", "hang"),
        ("SIGSEGV", "worker-died"),
        ("SIGKILL", "worker-died"),
        ("kill-host", "crash"),
        ("unsendable", "not-picklable"),
    ],
)
def test_a_fault_costs_one_trial_and_is_named(fault, code):
    with live(f"disguised:Faulty({fault!r})", epochs=1) as run:
        assert run.measure(TWO, "search").ok
        assert run.measure(THREE, "search").failure.code == code
        assert [finding.code for finding in run.findings] == [code]
        assert not run.allows(THREE)
        assert run.measure(TWO, "search").ok


@pytest.mark.long
def test_a_slow_exit_is_costed_in_full_but_waited_for_once():
    with live("disguised:Faulty('linger')", epochs=1) as run:
        trial = run.measure(THREE, "search")
        assert trial.stalled_workers == 3
        assert trial.epochs[0].shutdown >= 15 > trial.wall_seconds


@pytest.mark.long
def test_a_dataset_that_takes_seconds_a_sample_is_not_called_hung():
    with live("disguised:Slow", batch_size=1, batches=1, epochs=1) as run:
        assert run.measure(Settings(1, "fork"), "search").ok
