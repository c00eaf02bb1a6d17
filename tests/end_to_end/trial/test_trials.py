"""Trials in real trial processes record the right timings, and a fault costs only one of them."""

import pytest
from helpers import linux_only, live

from loadertune.protocol.messages import TrialLength
from loadertune.results import Settings

pytestmark = linux_only
TWO_WORKERS = Settings(2, "fork")
THREE_WORKERS = Settings(3, "fork")


def test_a_trial_times_its_parts_apart_and_reads_its_usage():
    with live("disguised:Mapped(int, 96)", epochs=2) as run:
        # This length leaves time for two epochs, however slowly the workers start.
        run.runner.length = lambda settings: TrialLength(5, 10, epochs=2)
        for settings in (
            TWO_WORKERS,
            TWO_WORKERS.but(persistent_workers=True),
            Settings(1, "forkserver"),
            Settings(),
        ):
            trial = run.measure(settings, "search")
            assert trial.epochs
            for epoch in trial.epochs:
                assert epoch.batches == 3
                assert epoch.complete
                assert 0 < epoch.start <= epoch.first_batch <= epoch.seconds
            if settings != TWO_WORKERS:  # Workers that are slow to start and do not persist get one epoch.
                assert len(trial.epochs) == 2
            assert (trial.usage.worker_bytes > 0) == bool(settings.num_workers)
            assert trial.batch.shared_bytes == 32 * 8


@pytest.mark.parametrize(("target", "options"), [("disguised:Huge(10**9)", {}), ("hazards:Endless", {})])
@pytest.mark.usefixtures("quick_starts")
def test_a_long_epoch_is_sampled_in_whole_waves(target, options):
    with live(target, budget=20, **options) as run:
        first = run.measure(THREE_WORKERS, "search").epochs[0]
        assert not first.complete
        assert first.batches % 3 == 0


@pytest.mark.usefixtures("quick_starts")
def test_a_run_cut_short_is_timed_as_a_whole_epoch():
    with live("hazards:Endless", batches=5, epochs=1) as run:
        (epoch,) = run.measure(TWO_WORKERS, "search").epochs
        assert epoch.batches == 5
        assert epoch.complete


@pytest.mark.usefixtures("quick_starts")
def test_forked_workers_never_inherit_an_in_process_read():
    with live("hazards:LazyHandle", batches=2) as run:
        run.measure(Settings(), "search")
        run.checks.verify(TWO_WORKERS)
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
        assert run.measure(TWO_WORKERS, "search").ok
        assert run.measure(THREE_WORKERS, "search").failure.code == code
        assert [finding.code for finding in run.findings] == [code]
        assert not run.allows(THREE_WORKERS)
        assert run.measure(TWO_WORKERS, "search").ok


@pytest.mark.long
def test_a_slow_exit_is_costed_in_full_but_waited_for_once():
    with live("disguised:Faulty('linger')", epochs=1) as run:
        trial = run.measure(THREE_WORKERS, "search")
        assert trial.stalled_workers == 3
        # Torch would wait 5 s for each of the three workers.
        assert trial.epochs[0].shutdown >= 15
        assert trial.wall_seconds < 15


@pytest.mark.long
def test_a_dataset_that_takes_seconds_a_sample_is_not_called_hung():
    with live("disguised:Slow", batch_size=1, batches=1, epochs=1) as run:
        assert run.measure(Settings(1, "fork"), "search").ok
