"""The first release saved less about a script's call, and loading its results makes up for that."""

import json

from helpers import FIXTURES

from loadertune.report import files

SAVED = FIXTURES / "result-1-script.json"


def test_a_dataset_that_the_first_release_saved_is_known_by_its_length():
    site = files.load(SAVED).workload.site
    assert site.has_dataset("Rows", 128)
    assert not site.has_dataset("Rows", 8)


def test_a_dataset_whose_class_was_saved_is_known_by_that_alone():
    document = json.loads(SAVED.read_text(encoding="utf-8"))
    document["workload"]["site"]["dataset"] = "Rows"
    site = files.load(SAVED, document).workload.site
    assert site.has_dataset("Rows", 8)
    assert not site.has_dataset("Other", 128)
