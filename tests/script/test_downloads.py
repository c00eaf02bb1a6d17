"""Which of a set-up's caches are kept for good."""

import pytest

from loadertune.script.files.downloads import worth_keeping

DOWNLOAD = b"from the server"


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Writes a download and some computed files, and returns whether the download stays."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def kept(download, *computed):
        caches = {}
        for name in (download, *computed):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(DOWNLOAD if name == download else b"computed")
            caches[str(path)] = str(path)
        return worth_keeping(caches, {len(DOWNLOAD)}) == [str(tmp_path / download)]

    return kept


def test_weights_stay_although_something_elsewhere_is_discarded(kept):
    assert kept("cache/models/weights.pt", "data/tokens.bin")


def test_an_archive_that_is_read_as_it_is_stays(kept):
    assert kept("cache/digits/images.gz")


@pytest.mark.parametrize("unpacked", ["cache/digits/images/0.png", "data/0.png"])
def test_an_archive_goes_with_what_was_unpacked_from_it(unpacked, kept):
    assert not kept("cache/digits/images.tgz", unpacked)


def test_a_download_goes_with_what_was_made_beside_it(kept):
    assert not kept("cache/corpus/text.csv", "cache/corpus/tokens.bin")
