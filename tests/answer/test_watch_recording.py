"""What `watch` records inside a training process, on a clock that is made up."""

import runpy
import threading

import pytest
import torch
from imitated_devices import imitated
from made_up_clock import Clock, SlowSamples
from torch.utils.data import DataLoader

from loadertune.answer.watch import records, summary
from loadertune.answer.watch.identity import Origins
from loadertune.answer.watch.recorder import Recorder
from loadertune.answer.watch.records import WatchPlan


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def recorder(tmp_path):
    """Watches this process's loaders during the test."""
    folder = tmp_path / "records"
    folder.mkdir()
    recorder = Recorder(WatchPlan(str(folder), str(tmp_path), debug=False))
    recorder.timer.install()
    yield recorder
    recorder.timer.uninstall()


@pytest.fixture
def folder(recorder, tmp_path):
    """Gives the folder of the recorder's files."""
    return tmp_path / "records"


def only_record(folder, stopped_at=None):
    (record,) = records.read_all(folder, stopped_at)
    return record


def train(loader, clock, step_seconds):
    for _ in loader:
        clock.advance(step_seconds)


def test_fetches_count_as_waiting_and_steps_do_not(clock, folder):
    train(DataLoader(SlowSamples(clock, seconds=0.3)), clock, step_seconds=5)
    record = only_record(folder)
    assert record.seconds == pytest.approx(3.0)
    assert record.batches == 10
    assert record.epochs == 1


def test_a_loader_that_is_rebuilt_each_epoch_is_one_and_its_first_epoch_is_kept_apart(clock, folder):
    for seconds in (1.0, 0.1, 0.1):
        train(DataLoader(SlowSamples(clock, seconds)), clock, step_seconds=1)
    record = only_record(folder)
    assert record.epochs == 3
    assert record.first_epoch_seconds == pytest.approx(10.0)
    assert record.seconds == pytest.approx(12.0)


def test_a_loader_from_the_wrapper_of_apply_is_named_by_the_users_line(tmp_path):
    (tmp_path / "loader_settings.py").write_text("def build(): return origins.of(DataLoader([1]))\n")
    (tmp_path / "train.py").write_text("\norigin = build()\n")
    names = {"DataLoader": DataLoader, "origins": Origins(str(tmp_path))}
    names = runpy.run_path(str(tmp_path / "loader_settings.py"), names)
    origin = runpy.run_path(str(tmp_path / "train.py"), names)["origin"]
    assert origin.identity.place == "train.py:2"


def test_a_look_at_one_batch_is_no_epoch(clock, folder):
    loader = DataLoader(SlowSamples(clock, seconds=1))
    next(iter(loader))
    train(loader, clock, step_seconds=1)
    assert only_record(folder).epochs == 1


def test_each_pass_over_a_loader_of_one_batch_is_an_epoch(clock, folder):
    loader = DataLoader(SlowSamples(clock, seconds=1, length=1))
    for _ in range(3):
        train(loader, clock, step_seconds=1)
    assert only_record(folder).epochs == 3


def test_a_loader_inside_a_dataset_is_not_counted_twice(clock, folder):
    def collate_with_another_loader(batch):
        return list(DataLoader(SlowSamples(clock, seconds=1, length=2)))

    train(DataLoader(range(3), collate_fn=collate_with_another_loader), clock, step_seconds=1)
    record = only_record(folder)
    assert record.seconds == pytest.approx(6.0)
    assert record.batches == 3


def test_the_start_of_an_epoch_counts_in_a_subclass_that_makes_its_own_iterator(clock, recorder, folder):
    class Stateful(DataLoader):
        def __iter__(self):
            clock.advance(7)
            return self._get_iterator()

    loader = Stateful(range(3))
    recorder.built(loader)
    train(loader, clock, step_seconds=1)
    assert only_record(folder).boundary_seconds == pytest.approx(7.0)


def test_a_background_thread_does_not_wait(clock, folder):
    thread = threading.Thread(target=list, args=[DataLoader(SlowSamples(clock, seconds=1))])
    thread.start()
    thread.join()
    record = only_record(folder)
    assert record.seconds == 0
    assert record.background_seconds == pytest.approx(10.0)
    assert record.background_batches == 10


def test_a_wait_that_is_cut_off_counts_up_to_the_end_of_the_script(clock, folder):
    def read_the_record_during_a_fetch(batch):
        return only_record(folder, stopped_at=clock.now + 60)

    (record,) = DataLoader(range(1), collate_fn=read_the_record_during_a_fetch)
    assert record.seconds == pytest.approx(60.0)


def test_a_run_of_days_shows_its_trend_from_a_file_that_does_not_grow(clock, folder):
    dataset = SlowSamples(clock, seconds=10, length=500)
    loader = DataLoader(dataset, collate_fn=len)
    sizes = set()
    for wait_seconds in (10, 10, 50, 90):
        dataset.seconds = wait_seconds
        train(loader, clock, step_seconds=100 - wait_seconds)
        sizes.update(path.stat().st_size for path in folder.iterdir())
    assert summary.trend_of(only_record(folder)) == pytest.approx([0.1, 0.1, 0.5, 0.9], abs=0.02)
    assert len(sizes) == 1


def test_a_gpu_is_noted_and_never_asked_or_awaited(folder):
    with imitated("cuda") as device:
        torch.ones(1).to("cuda")
        events_before = list(device.events)
        list(DataLoader(range(4)))
        assert device.events == events_before
    assert only_record(folder).may_use_a_gpu


def test_training_goes_on_if_nothing_can_be_recorded(folder, capfd):
    folder.rmdir()
    assert len(list(DataLoader(range(4)))) == 4
    assert "a loader cannot be watched" in capfd.readouterr().err


def test_a_file_that_was_left_incomplete_is_skipped(folder):
    (folder / "cut").write_bytes(bytes(10))
    assert records.read_all(folder, None) == []
