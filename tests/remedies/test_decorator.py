"""The printed decorator remembers a function's results, but never past a change."""

import random

import numpy as np
import pytest
from caches import needs_a_cache, noise
from dataset_traits import made
from PIL import Image
from typer.testing import CliRunner

from loadertune import LoadertuneError
from loadertune.answer.decorator import decorator_module
from loadertune.answer.set_up import WIDTH
from loadertune.cli import app
from loadertune.trial.inspecting.sample_state import SampleState

pytestmark = needs_a_cache
SCALE = 1


@pytest.fixture
def printed(tmp_path):
    """Returns the names that the printed decorator's module defines, with a cache in a new folder."""
    names = {"__name__": "loader_cache"}
    exec(decorator_module(8 << 20, str(tmp_path / "cache")), names)
    return names


def scaled_numbers(path, offset=0):
    return np.array(path.read_text().split(), int) * SCALE + offset


def test_a_result_is_served_until_an_argument_a_global_or_a_file_changes(printed, tmp_path, monkeypatch):
    path = tmp_path / "numbers"
    path.write_text("1 2")
    read = printed["cached"](scaled_numbers)
    read(path)[:] = 0
    assert read(path).tolist() == [1, 2]
    assert printed["STORE"].header().entries == 1
    assert read(path, offset=1).tolist() == [2, 3]
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert read(path).tolist() == [2, 4]
    path.write_text("3 4")
    assert read(path).tolist() == [6, 8]


def test_a_function_that_draws_is_not_remembered(printed):
    draw = printed["cached"](lambda: random.random())
    assert draw() != draw()


def test_a_function_that_changes_its_argument_runs_every_time(printed):
    append = printed["cached"](lambda items: items.append(1))
    lists = [], []
    for items in lists:
        append(items)
    assert lists == ([1], [1])


def test_the_module_stands_alone_and_keeps_the_folder_as_text():
    folder = "/a\"'\n\\ü"
    text = CliRunner().invoke(app, ["decorator", "--cache", "1GB", "--cache-dir", "/tmp" + folder]).stdout
    assert "loadertune" not in text
    assert max(map(len, text.splitlines())) <= WIDTH
    assert f"open_store(megabytes=1024, folder={'/tmp' + folder!a})" in text


def test_the_command_names_a_missing_option():
    error = CliRunner().invoke(app, ["decorator", "--cache", "1GB"]).exception
    assert isinstance(error, LoadertuneError)
    assert "Add --cache-dir" in str(error)


def test_a_cached_call_knows_the_files_of_one_inside_it_that_hits(printed, tmp_path):
    path = tmp_path / "numbers"
    path.write_text("1")
    inner = printed["cached"](lambda: int(path.read_text()))
    outer = printed["cached"](lambda: inner() + 10)
    assert [inner(), outer(), outer()] == [1, 11, 11]
    assert printed["STORE"].header().entries == 2
    path.write_text("2")
    assert [outer(), outer()] == [12, 12]


def test_an_image_that_is_not_loaded_yet_is_left_so(printed, tmp_path):
    noise(0).save(tmp_path / "a.jpg")
    open_image = printed["cached"](lambda path: Image.open(path))
    for _ in range(2):
        with open_image(tmp_path / "a.jpg") as image:
            assert image.tile


def test_the_checks_look_at_the_users_function_and_not_at_the_decorators_state(printed):
    read = printed["cached"](scaled_numbers)
    state = SampleState(made(lambda self, i: read(i)))
    assert scaled_numbers in state.users_functions
    assert "STORE" not in state.variables
