"""`--cache-dir` reaches the snippet as text, and never a trial."""

import pytest
from helpers import workload_with

from loadertune import LoadertuneError
from loadertune.answer.snippet import snippet_for, snippet_for_trials
from loadertune.options import parse_options
from loadertune.results import Settings

CACHED = Settings(remedies=("sample-cache",))


def test_a_folder_needs_a_size(tmp_path):
    with pytest.raises(LoadertuneError, match="needs a size too"):
        parse_options("a:b", cache_dir=tmp_path)


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadertuneError, match="file is a file"):
        parse_options("a:b", cache="1GB", cache_dir=tmp_path / "file" / "cache")


def test_the_folder_is_absolute_and_leaves_out_the_users_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    options = parse_options("a:b", cache="1GB", cache_dir="new")
    assert options.cache_dir.replace("\\", "/") == "~/new"
    assert not (tmp_path / "new").exists()


def test_only_the_printed_answer_names_the_folder():
    folder = "/scratch/'\n\"x"
    workload = workload_with(cache_bytes=1 << 20, cache_dir=folder, traits={})
    assert f"open_store(megabytes=1, folder={folder!r})" in snippet_for(CACHED, workload)
    assert "open_store(megabytes=1)" in snippet_for_trials(CACHED, workload)
