"""A live object is packed for a trial process with all that it needs, or else the reason is given."""

import pickle
import sys
import threading
from dataclasses import replace

import hazards
import pytest
import torch
from helpers import FIXTURES, workload_with
from torch.utils.data import TensorDataset

import loadertune
from loadertune.answer.snippet import snippet_for
from loadertune.remedies import usable
from loadertune.report import files
from loadertune.results import Settings
from loadertune.trial.building import live_objects


@pytest.mark.parametrize("make", [threading.Lock, lambda: open(__file__)])  # noqa: SIM115
def test_an_object_that_cannot_be_sent_shows_the_target_form(make):
    dataset = TensorDataset(torch.ones(4))
    dataset.parts = {"source": make()}
    with pytest.raises(loadertune.LoadertuneError, match=r"(?s)`parts\['source'\]`.*my_data:make_dataset"):
        loadertune.tune(dataset)
    source = dataset.parts["source"]
    if hasattr(source, "close"):
        source.close()


class Forgetful:
    """An object that leaves all its attributes behind when it is pickled."""

    def __getstate__(self):
        return {}


def test_a_file_that_only_the_live_object_has_open_rules_out_sharing_it():
    dataset = Forgetful()
    with open(__file__, "rb") as dataset.file:
        (finding,) = live_objects.findings_of(live_objects.pack(dataset))
    assert not finding.rules_out(Settings(1, "fork"))
    assert finding.rules_out(Settings(2, "fork"))


def test_a_class_from_main_rules_out_workers_that_would_import_it(monkeypatch):
    from_a_cell = type("Rows", (), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Rows", from_a_cell, raising=False)
    (finding,) = live_objects.findings_of(live_objects.pack([from_a_cell()]))
    assert not finding.rules_out(Settings(1, "fork"))
    assert finding.rules_out(Settings(1, "forkserver"))
    assert finding.rules_out(Settings(1, "spawn"))
    assert not usable("by-value", Settings(1, "spawn"), workload_with(interactive=True), "linux")


def test_a_global_that_a_cell_changed_travels_along(monkeypatch):
    monkeypatch.setattr(hazards, "PALETTE", {"red": 1}, raising=False)
    packed = live_objects.pack(hazards.GlobalRng())
    hazards.PALETTE = None
    live_objects.unpack(packed)
    assert hazards.PALETTE == {"red": 1}


def test_a_notebook_shows_names_as_text():
    saved = files.load(FIXTURES / "result-1.json")
    finding = replace(saved.findings[0], message="<script>alert(1)</script>")
    fields = vars(saved) | {"findings": (finding,)}
    page = loadertune.Result(**fields)._repr_html_()
    assert "<table" in page
    assert "<svg" in page
    assert "<script" not in page
    assert "<style" not in page


def test_a_trainer_gets_only_what_its_fields_can_say():
    workload = workload_with(
        default_context="fork",
        framework="transformers",
        trainer_keywords=("num_workers", "persistent_workers", "pin_memory"),
    )
    plain = Settings(4, "fork", persistent_workers=True)
    assert workload.can_express(plain)
    assert not workload.can_express(plain.but(prefetch_factor=4))
    assert not workload.can_express(plain.but(multiprocessing_context="spawn"))
    assert not workload.can_express(plain.adding("by-value"))
    names = {}
    exec(snippet_for(plain, workload), names)
    assert names["loader_kwargs"] == {
        "dataloader_num_workers": 4,
        "dataloader_persistent_workers": True,
    }


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_copy_of_a_tensor_is_in_shared_memory_if_the_original_is(is_shared):
    model = torch.nn.Linear(1, 1)
    if is_shared:
        model.share_memory()
    copied = pickle.loads(live_objects.pack(model).content)
    assert copied.weight.is_shared() == is_shared
    assert copied.weight.item() == model.weight.item()
