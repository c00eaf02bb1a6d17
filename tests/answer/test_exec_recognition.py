"""`exec` tells the code that was checked from any other, and notices when a worker's copy is out of date."""

import os
import types

import numpy as np
import pytest
import torch
from edited_scripts import enter_empty_project
from reach_scripts import EDITS_TO_THE_SAMPLE_CODE, HARMLESS_EDITS, TRAINING, edit, write_project
from script_results import FOUR, result_for

from loadertune.answer.calls import answers_for_the_script
from loadertune.answer.exec import command, matching
from loadertune.answer.exec.changes import DatasetBaseline
from loadertune.script.inside.sample_code import SampleCodeReader


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return enter_empty_project(tmp_path, monkeypatch)


def difference_after(change, body=TRAINING):
    """Tunes a project and edits it. Returns what `exec` then says is different, or None."""
    write_project(body)
    answers = answers_for_the_script(result_for(FOUR))
    (tuned,) = command.plan_for(answers).loaders
    edit(*change)
    edited_code = result_for(FOUR).workload.site.checked
    return matching.difference(edited_code, tuned)


@pytest.mark.parametrize("change", HARMLESS_EDITS.values(), ids=HARMLESS_EDITS)
def test_an_edit_beside_the_sample_code_is_no_difference(change):
    assert difference_after(change) is None


@pytest.mark.parametrize("change", EDITS_TO_THE_SAMPLE_CODE.values(), ids=EDITS_TO_THE_SAMPLE_CODE)
def test_an_edit_to_the_sample_code_is_a_difference(change):
    assert difference_after(change)


def test_the_edited_definition_and_its_file_are_named():
    said = difference_after(EDITS_TO_THE_SAMPLE_CODE["its helper"])
    assert said == "`jitter` in augment.py has changed since the tuning"


A_MODELS_METHOD = """\
class Model:
    def forward(self, x): return 2 * x
    def stack(self, batch): return batch
    def collate(self, batch): return self.stack(batch)
loader = DataLoader(Rows(lambda x: x + 1), collate_fn=Model().collate)
"""


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [("2 * x", "x", False), ("return batch", "return batch[::-1]", True), ("x + 1", "x - 1", True)],
)
def test_of_a_method_or_a_lambda_only_its_own_code_counts(old, new, differs):
    difference = difference_after(("train.py", old, new), A_MODELS_METHOD)
    assert bool(difference) == differs


class Lazy(torch.utils.data.Dataset):
    """Makes its random generator when the first sample is read."""

    generator = None

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.default_rng()
        return self.generator.random()


@pytest.mark.parametrize("is_unsafe_after_a_read", [False, True])
def test_what_a_read_sets_up_counts_only_where_forking_after_it_is_known_to_harm(is_unsafe_after_a_read):
    dataset = Lazy()
    reader = SampleCodeReader(os.getcwd())
    before_a_read = reader.read(dataset, None)
    dataset[0]
    after_a_read = reader.read(dataset, None)
    tuned = types.SimpleNamespace(is_unsafe_after_a_read=is_unsafe_after_a_read)

    obstacle = matching.unchecked_code(after_a_read, before_a_read, tuned)

    assert bool(obstacle) == is_unsafe_after_a_read


class Records(torch.utils.data.Dataset):
    """Its samples read every attribute but `unread`, and they fill `cache`."""

    def __init__(self):
        self.size = 8
        self.unread = 0
        self.cache = {}
        self.rows = [{"label": 0, "path": f"{number}.png"} for number in range(1000)]
        self.array = np.zeros(1_000_000, np.int8)
        self.tensor = torch.zeros(1_000_000, dtype=torch.int8)

    def __getitem__(self, index):
        self.cache[index] = self.size
        return self.rows[index]["label"], self.array[index], self.tensor[index]


@pytest.mark.parametrize(
    ("statement", "paths"),
    [
        ("pass", []),
        ("data.unread = 1", []),
        ("data[0]", []),
        ("vars(data).update(size=9)", ["size"]),
        ("data.rows[777]['label'] = 1", ["rows"]),
        ("data.array[777_777] = 1", ["array"]),
        ("data.tensor[777_777] = 1", ["tensor"]),
    ],
)
def test_the_scripts_changes_to_what_samples_read_are_seen(statement, paths):
    data = Records()
    baseline = DatasetBaseline(data, None)
    exec(statement, {"data": data})
    changed = baseline.changed_paths(thorough=True)
    assert baseline.changed_by_the_script(changed) == paths


class ByName(torch.utils.data.Dataset):
    """Reads an attribute whose name does not appear in its `__getitem__`."""

    def __init__(self):
        self.size_0 = 8

    def __getitem__(self, index):
        return getattr(self, f"size_{index}")


def test_an_attribute_that_is_read_by_a_computed_name_is_watched():
    data = ByName()
    baseline = DatasetBaseline(data, None)
    data.size_0 = 9
    assert baseline.changed_paths(thorough=False) == ["size_0"]


@pytest.mark.parametrize(("name", "is_seen"), [("size", True), ("array", True), ("unread", False)])
def test_an_assignment_to_what_samples_read_is_noticed_once(name, is_seen):
    data = Records()
    baseline = DatasetBaseline(data, None)
    setattr(data, name, 99)
    assert baseline.was_assigned_to() == is_seen
    assert not baseline.was_assigned_to()
