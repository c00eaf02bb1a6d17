"""What `watch` says about a run, which status it exits with, and how its ranks share their figures."""

import sys

import pytest

from loadertune.answer.exec import launch
from loadertune.answer.watch import ranks
from loadertune.answer.watch.records import Description, Identity, Record
from loadertune.answer.watch.report import report_of
from loadertune.answer.watch.summary import Run
from loadertune.cli import watching
from loadertune.errors import LoadertuneError

RUN_SECONDS = 100.0


def record(seconds, place="train.py:9", shuffled=True, process=None, **figures):
    """Returns the record of a loader that was in use for the whole run. `process` changes its description."""
    facts = {
        "is_built_directly": True,
        "workers": 0,
        "pid": 1,
        "rank": 0,
        "world_size": 1,
        "is_multiprocessing_child": False,
        "python_arguments": ["train.py", "--lr", "0.1"],
    }
    description = Description(Identity(place, "Photos", shuffled), **(facts | (process or {})))
    usual = {"first_used_at": 0.0, "last_used_at": RUN_SECONDS, "batches": 10, "epochs": 1}
    return Record(description, seconds=seconds, **(usual | figures))


def of_rank(rank, seconds, world_size=2):
    return record(seconds, process={"pid": 10 + rank, "rank": rank, "world_size": world_size})


def in_the_background(seconds):
    return record(0.0, batches=0, background_batches=10, background_seconds=seconds)


def text_of(*records, max_share=None, has_failed=False):
    report = report_of(Run(RUN_SECONDS, list(records)), max_share, has_failed)
    return "\n".join(line.text for line in report.lines)


def command_of(*records):
    return text_of(*records).splitlines()[-1]


def test_each_loader_has_its_share_and_the_headline_their_sum():
    text = text_of(record(30.0), record(5.0, "train.py:12"))
    assert "training waited 35 s for data, 35% of the 100 s run." in text
    assert "train.py:9 (Photos, shuffled, no workers)\nWaited 30 s, 30% of the run" in text
    assert "train.py:12 (Photos, shuffled, no workers)\nWaited 5.0 s, 5.0% of the run" in text


def test_the_first_epoch_is_set_against_the_later_ones():
    text = text_of(record(30.0, batches=30, first_epoch_batches=10, first_epoch_seconds=20.0))
    assert "The wait for a batch was 2.0 s in the first epoch, and 500 ms later." in text


def test_the_share_is_also_given_without_a_long_set_up():
    text = text_of(record(20.0, first_used_at=60.0))
    assert "Without set-up, it is 50% of the 40 s of training time." in text


def test_a_short_set_up_gets_no_second_share():
    assert "Without set-up" not in text_of(record(20.0, first_used_at=1.0))


def test_a_loader_that_does_not_shuffle_has_passes_and_no_epochs():
    text = text_of(record(30.0, shuffled=False, batches=18, epochs=18, process={"workers": 2}))
    assert "18 batches in 18 passes" in text
    assert "epoch" not in text


def test_the_trend_is_told_in_order():
    text = text_of(record(40.0, batches=40, readings=((25.0, 25.0),)))
    assert "It waited 100% of the time at first, then 20%, 20% and 20%." in text


def test_a_short_wait_gets_no_command():
    text = text_of(record(2.0))
    assert "There is nothing to gain" in text
    assert "loadertune run" not in text


def test_a_failed_run_does_not_claim_that_there_is_nothing_to_gain():
    assert "nothing to gain" not in text_of(record(2.0), has_failed=True)


def test_a_busy_background_thread_is_neither_waiting_nor_nothing_to_gain():
    text = text_of(in_the_background(90.0))
    assert "could not be measured" in text
    assert "nothing to gain" not in text


def test_with_a_gpu_the_figure_is_called_an_upper_limit():
    assert "tuning may save less than this" in text_of(record(30.0, may_use_a_gpu=True))


def test_the_slowest_rank_decides():
    text = text_of(of_rank(0, 5.0), of_rank(1, 40.0))
    assert "training waited 40 s" in text
    assert "That is rank 1, the slowest of 2. The quickest waited 5.0%." in text


def test_processes_that_follow_one_another_are_added_up():
    first = record(10.0, last_used_at=40.0)
    second = record(20.0, process={"pid": 2}, first_used_at=50.0)
    assert "Waited 30 s, 30% of the run, for 20 batches in 2 epochs." in text_of(first, second)


@pytest.mark.parametrize(
    ("records", "status"),
    [
        ([record(10.0)], 0),
        ([record(10.1)], 3),
        ([record(6.0), record(6.0, "train.py:12")], 3),
        ([of_rank(0, 6.0), of_rank(1, 6.0)], 0),
        ([of_rank(0, 1.0), of_rank(1, 11.0)], 3),
        ([], 4),
        ([in_the_background(5.0)], 0),
        ([in_the_background(50.0)], 4),
    ],
)
def test_the_status_under_a_limit_of_ten_percent(records, status):
    assert report_of(Run(RUN_SECONDS, records), 0.1, has_failed=False).status == status


@pytest.mark.parametrize("records", [[], [record(99.0)]])
def test_without_a_limit_the_status_is_zero(records):
    assert report_of(Run(RUN_SECONDS, records), None, has_failed=False).status == 0


@pytest.mark.parametrize(
    ("python_arguments", "command"),
    [
        (["train.py", "--lr", "0.1"], "loadertune run train.py --lr 0.1"),
        (["-u", "-W", "ignore", "train.py", "-m"], "loadertune run train.py -m"),
        (["-m", "my.train", "x=1"], "loadertune run -m my.train x=1"),
        (["-Ximporttime", "-umtrain"], "loadertune run -m train"),
        (["train.py", "--token", "abcdefgh"], "loadertune run train.py --token ..."),
        (["-c", "import train"], "loadertune MODULE:FUNCTION"),
    ],
)
def test_the_command_repeats_the_script_and_its_arguments(python_arguments, command):
    assert command_of(record(30.0, process={"python_arguments": python_arguments})) == command


def test_the_command_for_ranks_starts_as_many():
    command = command_of(of_rank(0, 30.0), of_rank(1, 30.0))
    assert command == "torchrun --nproc-per-node 2 -m loadertune run train.py --lr 0.1"


def test_the_command_for_several_nodes_counts_them():
    command = command_of(of_rank(2, 30.0, world_size=6), of_rank(3, 30.0, world_size=6))
    assert command.startswith("torchrun --nnodes 3 --nproc-per-node 2 ")


def test_a_slow_test_loader_is_named_in_the_command():
    training = record(1.0, last_used_at=50.0)
    testing = record(30.0, "train.py:20", shuffled=False, first_used_at=60.0)
    assert command_of(training, testing) == "loadertune run --loader train.py:20 train.py --lr 0.1"


def test_only_the_last_of_torchruns_ranks_reports_and_it_has_all_records(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    runs = []
    for rank in (1, 0):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        runs.append(ranks.gather(Run(10.0 + rank, [of_rank(rank, 5.0)])))
    first, last = runs
    assert first is None
    assert last.seconds == 11.0
    assert {record.description.rank for record in last.records} == {0, 1}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("text", "share"), [("10%", 0.1), ("0.5%", 0.005), ("0%", 0.0), ("100 %", 1.0)])
def test_a_limit_is_a_percentage(text, share):
    assert watching.parse_share(text) == pytest.approx(share)


@pytest.mark.parametrize("text", ["10", "0.1", "-1%", "101%", "nan%", "5s", ""])
def test_any_other_limit_is_refused(text):
    with pytest.raises(LoadertuneError, match="such as 10%"):
        watching.parse_share(text)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["train.py", "--max-wait", "10%"], "Put --max-wait before the script"),
        (["--max-wiat", "10%", "train.py"], "has no option --max-wiat"),
        (["missing.py"], "There is no file missing.py"),
        (["python"], "Name the script"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_runs(words, said):
    with pytest.raises(LoadertuneError, match=said):
        watching.watch(words)


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        (["python", "-m", "train"], ["-m", "train"]),
        (["torchrun", "train.py"], ["-m", "torch.distributed.run", "train.py"]),
    ],
)
def test_python_and_torchrun_mean_those_of_this_environment(words, arguments):
    assert launch.command_for(words, "watch") == [sys.executable, *arguments]
