"""A result records the options that the user gave, so that its advice and its snippet can name them."""

from pathlib import Path

import pytest

from loadertune.options import parse_options
from loadertune.privacy import public_options
from loadertune.target import Script


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, ()),
        ({"budget": "auto", "epochs": 10, "allow": ()}, ()),
        ({"step_time": "50ms", "batch_size": 64}, ("--batch-size", "64", "--step-time", "50ms")),
        ({"batch_size": None}, ("--batch-size", "none")),
        ({"remedies": False, "shuffle": False}, ("--no-shuffle", "--no-remedies")),
        ({"contexts": ["fork", "spawn"]}, ("--contexts", "fork,spawn")),
        ({"collate_fn": "data:Pad(token='hunter2')"}, ("--collate-fn", "data:Pad(token='...')")),
        ({"study": Path.home() / "runs" / "a.db"}, ("--study", "a.db")),
    ],
)
def test_only_given_options_are_recorded_and_none_is_private(given, words):
    assert public_options(parse_options("data:Photos", **given)) == words


def test_a_script_records_a_default_value_that_overrides_its_own():
    script = Script("pkg.train", is_module=True, loader="2", reads_epochs=False)
    assert public_options(parse_options(script, epochs=10)) == ("--loader", "2", "--epochs", "10", "-m")
