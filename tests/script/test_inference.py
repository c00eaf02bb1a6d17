"""Tests that a script which never trains is tuned for its passes, and that a pass before training is not."""

import pytest
from followed_scripts import follow, plans_of

from loadertune.script.inside import inference

EMBEDS = """
with torch.inference_mode():
    features = [model(batch) for batch in DataLoader(rows(500), 2)]
done.append("saved")
"""
STATISTICS = """
loader = DataLoader(rows(500), 2, shuffle=True)
done.append(sum(1 for batch in DataLoader(rows(300), 2)))
for epoch in range(3):
    for batch in loader:
        update(batch)
"""
# Each job has its script, and for each of its loaders the expected passes and batches in a pass.
JOBS = {
    "a comprehension": (EMBEDS, [(1, 500)]),
    "no model": ("total = 0\nfor batch in DataLoader(rows(500), 2):\n    total += batch.sum()", [(1, 500)]),
    "a short pass": ("evaluate(DataLoader(rows(2), 2))", [(1, 2)]),
    "unused epochs": ("args = argparse.Namespace(epochs=90)\nevaluate(DataLoader(rows(500), 2))", [(1, 500)]),
    "several checkpoints": (
        "loader = DataLoader(rows(500), 2)\nfor name in ['a', 'b', 'c']:\n    evaluate(loader)",
        [(3, 500)],
    ),
    "two passes in a row": ("data = DataLoader(rows(500), 2)\nevaluate(data)\nevaluate(data)", [(2, 500)]),
    "a query and a gallery": (
        "evaluate(DataLoader(rows(100), 2))\nevaluate(DataLoader(rows(900), 2))",
        [(1, 100), (1, 900)],
    ),
    "a limit": (
        "for i, batch in enumerate(DataLoader(rows(500), 2)):\n    if i == 199:\n        break",
        [(1, 200)],
    ),
    "a look first": (
        "loader = DataLoader(rows(500), 2)\nprint(next(iter(loader)))\nevaluate(loader)",
        [(1, 500)],
    ),
    "counted batches": (
        "batches = iter(DataLoader(rows(500), 2))\nfor _ in range(300):\n    model(next(batches))",
        [(1, 300)],
    ),
    "a count that a cut upsets": (
        "loader = DataLoader(rows(500), 2)\nall_of = list(loader)\nassert len(all_of) == len(loader)",
        [(1, 500)],
    ),
    "the evaluation mode of a training script": (
        """
def main(args):
    training = DataLoader(rows(50), 2)
    validation = DataLoader(rows(500), 2)
    if args.evaluate:
        evaluate(validation)
        return
    for epoch in range(args.epochs):
        for batch in training:
            update(batch)
main(argparse.Namespace(evaluate=True, epochs=90))
""",
        [(1, None), (1, 500)],
    ),
}


@pytest.mark.parametrize("shape", JOBS)
def test_a_job_is_planned_for_the_passes_that_it_makes(shape, tmp_path):
    body, plans = JOBS[shape]
    assert plans_of(body, tmp_path) == plans


def test_a_job_is_stopped_before_it_saves_partial_results(tmp_path):
    _, done = follow(EMBEDS, tmp_path)
    assert done == []


def test_a_flag_that_is_off_keeps_the_training_code_from_delaying_the_job(tmp_path):
    body = """
args = argparse.Namespace(train=False)
evaluate(DataLoader(rows(500), 2))
done.append("evaluated")
if args.train:
    update(rows(1))
"""
    _, done = follow(body, tmp_path)
    assert done == []


def test_a_job_is_known_not_to_learn(tmp_path):
    found, _ = follow(EMBEDS, tmp_path)
    assert not found.training.learns


def test_a_jobs_step_includes_what_it_writes_now_and_then(tmp_path):
    body = "for i, batch in enumerate(DataLoader(rows(500), 2)):\n    time.sleep(0.008 * (i % 8 == 0))"
    found, _ = follow(body, tmp_path)
    assert found.training.step.seconds >= 0.001


@pytest.mark.parametrize("fields", [{"loader": "1"}, {"measures_step": False}])
def test_a_job_has_one_pass_with_a_named_loader_or_a_given_step_too(fields, tmp_path):
    found, _ = follow(EMBEDS, tmp_path, **fields)
    assert found.training.passes == 1


def test_a_statistics_pass_before_training_is_whole_and_is_not_the_job(tmp_path):
    found, done = follow(STATISTICS, tmp_path)
    assert done == [300]
    assert len(found.tuned) == 1
    assert found.training.number == 1
    assert found.training.passes == 3


def test_a_script_that_trains_after_a_cut_is_to_be_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_PATIENCE", -1.0)
    answer, _ = follow(STATISTICS, tmp_path)
    assert answer.follows_a_cut


def test_no_pass_is_cut_in_a_run_that_needs_whole_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "_PATIENCE", -1.0)
    _, done = follow(STATISTICS, tmp_path, needs_whole_passes=True)
    assert done == [300]


def test_a_scripts_own_failure_is_not_taken_for_the_end_of_a_job(tmp_path):
    answer, _ = follow("for i, batch in enumerate(DataLoader(rows(500), 2)):\n    assert i < 9", tmp_path)
    assert "failed" in answer.message
