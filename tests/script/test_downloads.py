"""Tests which of the files that a script's set-up cached are kept for good."""

import pytest

from loadertune.script.files.downloads import worth_keeping

DOWNLOAD = b"from the server"


@pytest.fixture
def is_kept(tmp_path, monkeypatch):
    """Return a function that writes a download and some computed files, and says if the download stays."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def is_kept(download, *computed):
        caches = {}
        for name in (download, *computed):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(DOWNLOAD if name == download else b"computed")
            caches[str(path)] = str(path)
        return worth_keeping(caches, {len(DOWNLOAD)}) == [str(tmp_path / download)]

    return is_kept


def test_weights_stay_although_something_elsewhere_is_discarded(is_kept):
    assert is_kept("cache/models/weights.pt", "data/tokens.bin")


def test_an_archive_that_was_not_unpacked_stays(is_kept):
    assert is_kept("cache/digits/images.gz")


@pytest.mark.parametrize("unpacked", ["cache/digits/images/0.png", "data/0.png"])
def test_an_archive_is_discarded_with_what_was_unpacked_from_it(unpacked, is_kept):
    assert not is_kept("cache/digits/images.tgz", unpacked)


def test_a_download_is_discarded_with_what_was_made_beside_it(is_kept):
    assert not is_kept("cache/corpus/text.csv", "cache/corpus/tokens.bin")
