"""Tests which files count as a script's cache, and which changes the inventory of a folder notices."""

import time

import pytest
from users_files import enter_folder_of_files

from loadertune.script.files import downloads
from loadertune.script.files.caches import caches_among
from loadertune.script.files.inventory import Inventory
from loadertune.script.files.journal import Entry


@pytest.fixture
def folder(tmp_path, monkeypatch):
    return enter_folder_of_files(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("kind", "path", "seconds_before", "kept"),
    [
        ("missed", "data/tokens.pt", 0, ["data/tokens.pt", "data/vocab.txt"]),
        ("read", "data", 0, ["data/tokens.pt", "data/vocab.txt"]),
        ("missed", "data", 5, ["data/tokens.pt", "data/vocab.txt"]),
        ("missed", "data", -5, []),
        ("missed", "out", 5, []),
        ("read", "out/train.log", 0, []),
    ],
)
def test_a_cache_is_what_the_set_up_wanted_and_made(kind, path, seconds_before, kept, tmp_path):
    began = time.time()
    for name in ("data/tokens.pt", "data/vocab.txt", "out/args.yaml", "out/train.log"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    new = {str(path): str(path) for path in tmp_path.rglob("*")}
    entries = [
        Entry(kind, str(tmp_path / path), "1", began - seconds_before),
        Entry("open", str(tmp_path / "out/train.log"), "1", began),
    ]
    late_end = Entry("set-up-ended", "", "1", began + 60)
    made_in_the_set_up = caches_among(new, [*entries, late_end])
    assert sorted(made_in_the_set_up) == [str(tmp_path / name) for name in kept]

    early_end = Entry("set-up-ended", "", "1", began - 60)
    made_after_the_set_up = caches_among(new, [*entries, early_end])
    assert made_after_the_set_up == []


@pytest.mark.parametrize(
    ("name", "size", "is_a_download"),
    [
        ("cache/torch/hub/checkpoints/resnet.pth", 5000, True),
        ("cache/torch/hub/checkpoints/statistics.pt", 4000, False),
        ("cache/project/weights.bin.partial", 5000, False),
        ("cache/huggingface/hub/models--bert/blobs/1a2b", 4000, True),
        ("cache/huggingface/hub/models--bert/blobs/1a2b.incomplete", 4000, False),
        ("cache/huggingface/datasets/imdb/cache-1a2b.arrow", 4000, False),
        ("project/data/archive.zip", 5000, False),
    ],
)
def test_a_download_lies_in_a_cache_and_came_from_a_server(name, size, is_a_download, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for variable in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"):
        monkeypatch.delenv(variable, raising=False)
    path = tmp_path.resolve() / name
    path.parent.mkdir(parents=True)
    path.write_bytes(bytes(size))
    kept = downloads.worth_keeping({str(path): str(path)}, announced_sizes={5000})
    assert bool(kept) == is_a_download


def test_the_inventory_names_what_changed_came_or_went(folder):
    inventory = Inventory([str(folder)], ignored=[str(folder / "old")])
    assert inventory.changed() == []
    assert inventory.is_whole is True
    for name in ("a.pt", "my runs/new.pt", "old/g.pt"):
        (folder / name).write_text("a day")
    (folder / "e.txt").unlink()
    assert inventory.changed() == [str(folder / name) for name in ("a.pt", "e.txt", "my runs/new.pt")]
