"""A Trainer's `dataloader_*` fields reach all its loaders, so they are not set if one was not checked."""

import sys
from pathlib import Path

import pytest
from edited_scripts import enter_empty_project
from reach_scripts import write_project
from script_results import FOUR, result_for

from loadertune import LoadertuneError
from loadertune.answer.apply.change import change_for
from loadertune.answer.reach.survey import Survey

LOOK_ALIKE = """\
from torch.utils.data import DataLoader
class TrainingArguments:
    def __init__(self, dataloader_num_workers=0): self.dataloader_num_workers = dataloader_num_workers
class Trainer:
    def __init__(self, model, args, train_dataset): self.args, self.train_dataset = args, train_dataset
    def get_train_dataloader(self): return self.predict(self.train_dataset)
    def predict(self, test_dataset):
        return DataLoader(test_dataset, num_workers=self.args.dataloader_num_workers)
"""
SET_UP = """\
from transformers import Trainer, TrainingArguments
splits = Rows()
runner = Trainer(None, TrainingArguments(dataloader_num_workers=0), train_dataset=splits)
"""
TRAINS = "loader = runner.get_train_dataloader()\n"
UNCHECKED = [
    "runner.predict(Stream())",
    "runner.predict(test_dataset=Rows(Noise()))",
    "runner.evaluate(eval_dataset=Stream())",
    "runner.predict(unknown)",
]
CHECKED = [
    "runner.evaluate()",
    "runner.predict(splits)",
    "runner.predict(Rows(root='data/test'))",
    "unknown.predict(Stream())",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = enter_empty_project(tmp_path, monkeypatch)
    library = folder.parent / "site-packages"
    (library / "transformers").mkdir(parents=True)
    (library / "transformers" / "__init__.py").write_text(LOOK_ALIKE)
    monkeypatch.syspath_prepend(library)
    monkeypatch.setitem(sys.modules, "transformers", None)  # This has the entry restored after the test.
    del sys.modules["transformers"]
    return folder


def tuned():
    return result_for(FOUR, framework="transformers", trainer_keywords=("num_workers", "persistent_workers"))


def tuned_before(later_call):
    """Returns the result for a script that trains, and that makes this call only after the tuning's end."""
    write_project(f"{SET_UP}{TRAINS}def later(unknown): {later_call}")
    return tuned()


def flag_is_withheld(result):
    site = result.workload.site
    return Survey(site, Path.cwd()).has_unseen_uses([site])


@pytest.mark.parametrize("call", UNCHECKED)
def test_apply_refuses_if_the_trainer_gets_another_kind_of_dataset(call):
    result = tuned_before(call)
    with pytest.raises(LoadertuneError, match=r"dataset at train\.py:\d+, which was not checked"):
        change_for(result, Path.cwd())


@pytest.mark.parametrize("call", UNCHECKED)
def test_no_flag_is_offered_if_the_trainer_gets_another_kind_of_dataset(call):
    assert flag_is_withheld(tuned_before(call))


@pytest.mark.parametrize("call", CHECKED)
def test_apply_sets_the_fields_if_the_trainer_gets_only_checked_kinds_of_dataset(call):
    (edited,) = change_for(tuned_before(call), Path.cwd()).files.values()
    assert b"dataloader_num_workers=4" in edited


def test_the_snippet_says_that_its_fields_reach_predict():
    assert "predict()" in tuned_before("pass").recommendation.snippet


def test_apply_sets_the_fields_if_the_prediction_itself_was_tuned():
    write_project(f"{SET_UP}loader = runner.predict(Rows(Noise()))")
    (edited,) = change_for(tuned(), Path.cwd()).files.values()
    assert b"dataloader_num_workers=4" in edited
