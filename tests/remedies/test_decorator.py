"""The printed decorator remembers a function's results, but never past a change."""

import random

import numpy as np
import pytest
from typer.testing import CliRunner

from loadertune import LoadertuneError
from loadertune.answer.decorator import decorator_module
from loadertune.answer.set_up import WIDTH
from loadertune.cli import app

SCALE = 1


@pytest.fixture
def printed(tmp_path):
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
