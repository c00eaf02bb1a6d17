"""A remembered decoder gives what the real one gives, and leaves an image as the real one leaves it."""

import io
import random
import sys
import types

import numpy as np
import pytest
from cache_traps import ONLY_FOR_DECODERS, TRAPS
from caches import (
    counting_calls,
    epochs_of,
    exactly,
    let_files_age,
    new_store,
    noise,
    pasted,
    with_decoders,
    write_photos,
)
from dataset_traits import made, traits
from helpers import workload_with
from PIL import Image, ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin

from loadertune import remedies
from loadertune.remedies.printed_patches import Patches
from loadertune.results import Settings

PILLOW = "Pillow's JPEG", "Pillow's PNG", "Pillow's WebP", "Pillow's TIFF"


def turned():
    """Returns EXIF data whose orientation tag says that the image is rotated by a quarter turn."""
    exif = Image.Exif()
    exif[274] = 6
    return exif


def with_text():
    """Returns PNG metadata with one text chunk."""
    text = PngImagePlugin.PngInfo()
    text.add_text("label", "cat")
    return text


SAVED = [
    *(("jpg", mode, {}) for mode in ("RGB", "L", "CMYK")),
    ("jpg", "RGB", {"progressive": True, "exif": turned()}),
    *(("png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")),
    ("png", "P", {"transparency": 3}),
    ("png", "RGB", {"pnginfo": with_text(), "exif": turned()}),
    ("webp", "RGB", {"exif": turned()}),
    ("webp", "RGBA", {"lossless": True}),
    *(("tif", mode, {"compression": "tiff_lzw"}) for mode in ("RGB", "P", "F", "I;16")),
    ("tif", "RGB", {}),
]


def everything_about(source):
    """Loads an image, and returns all that a dataset could observe of it."""
    with Image.open(source) as image:
        image.load()
        facts = [exactly(image), image.format, dict(image.getexif()), getattr(image, "text", None)]
        facts.append(exactly(ImageOps.exif_transpose(image)))
        if image.mode not in ("F", "I;16"):
            facts.append(exactly(image.convert("RGBA")))
        image.load()
        return facts


@pytest.mark.parametrize("source_of", [lambda path: path, lambda path: io.BytesIO(path.read_bytes())])
@pytest.mark.parametrize(("suffix", "mode", "options"), SAVED)
def test_a_hit_is_the_same_image_and_decodes_nothing(suffix, mode, options, source_of, tmp_path):
    path = tmp_path / f"image.{suffix}"
    noise(0, mode="L" if mode == "I;16" else "RGB").convert(mode).save(path, **options)
    let_files_age()
    store = new_store()
    dataset = made(lambda self, i: everything_about(source_of(path)))
    cached = with_decoders(dataset, store, *PILLOW)
    assert cached[0] == dataset[0]
    assert cached[0] == dataset[0]
    assert store.header().entries == 1


def test_a_hit_does_not_start_the_decoder(tmp_path):
    noise(0).save(tmp_path / "a.jpg")
    let_files_age()
    cached = with_decoders(made(lambda self, i: Image.open(tmp_path / "a.jpg").load()), new_store(), *PILLOW)
    cached[0]
    with counting_calls(Image, "_getdecoder") as calls:
        cached[0]
    assert [arguments[1] for arguments in calls] == ["raw"]


@pytest.mark.parametrize("suffix", ["png", "webp", "tif"])
def test_each_frame_of_an_animation_is_its_own(suffix, tmp_path):
    path = tmp_path / f"frames.{suffix}"
    noise(0).save(path, save_all=True, append_images=[noise(1), noise(2)])
    let_files_age()

    def read_frame(self, index):
        with Image.open(path) as image:
            image.seek(index)
            return exactly(image.convert("RGB"))

    dataset = made(read_frame)
    cached = with_decoders(dataset, new_store(), *PILLOW)
    assert [cached[index] for index in (0, 1, 2) * 2] == [dataset[index] for index in (0, 1, 2) * 2]


def test_a_tiff_that_turns_as_it_loads_is_turned_once(tmp_path):
    path = tmp_path / "turned.tif"
    noise(0).save(path, exif=turned())
    let_files_age()
    dataset = made(lambda self, i: everything_about(path))
    cached = with_decoders(dataset, new_store(), *PILLOW)
    assert [cached[0], cached[0]] == [dataset[0]] * 2


def test_a_broken_file_fails_again_once_pillow_no_longer_allows_it(tmp_path, monkeypatch):
    path = tmp_path / "cut.jpg"
    noise(0, (200, 200)).save(path)
    path.write_bytes(path.read_bytes()[:5000])
    let_files_age()
    cached = with_decoders(made(lambda self, i: Image.open(path).convert("RGB")), new_store(), *PILLOW)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    cached[0]
    monkeypatch.undo()
    with pytest.raises(OSError, match="truncated"):
        cached[0]


def test_a_file_of_the_users_stays_open_after_a_hit(tmp_path):
    noise(0).save(tmp_path / "a.png")
    let_files_age()
    with (tmp_path / "a.png").open("rb") as file:
        cached = with_decoders(made(lambda self, i: Image.open(file).convert("L")), new_store(), *PILLOW)
        assert exactly(cached[0]) == exactly(cached[0])
        assert not file.closed


def test_a_member_of_an_npz_file_is_remembered_until_the_file_is_rewritten(tmp_path):
    path = tmp_path / "arrays.npz"
    store = new_store()
    dataset = made(lambda self, i: dict(np.load(path)))
    cached = with_decoders(dataset, store, "NumPy's .npz")
    for value in (1, 2):
        np.savez_compressed(path, rows=np.full((3, 4), value), columns=np.ones((3, 4), order="F"))
        let_files_age()
        cached[0]["rows"][:] = 9
        assert exactly(cached[0]) == exactly(dataset[0])
    assert store.header().entries == 4


def test_nothing_stays_patched_after_a_read_that_fails(tmp_path):
    cached = with_decoders(made(lambda self, i: Image.open(tmp_path / "gone")), new_store(), *PILLOW)
    with pytest.raises(FileNotFoundError):
        cached[0]
    assert "load" not in vars(JpegImagePlugin.JpegImageFile)


def test_a_decoder_that_the_user_has_replaced_is_not_remembered(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", rows=np.ones(3))
    let_files_age()
    monkeypatch.setattr(np.lib.npyio.NpzFile, "__getitem__", lambda self, name: np.random.rand(3))
    dataset = made(lambda self, i: np.load(tmp_path / "a.npz")["rows"].tolist())
    cached = with_decoders(dataset, new_store(), "NumPy's .npz")
    assert cached[0] != cached[0]


def test_a_patch_reaches_a_function_that_was_imported_by_its_name(monkeypatch):
    users = types.ModuleType("users")
    exec("from textwrap import dedent", vars(users))
    monkeypatch.setitem(sys.modules, "users", users)
    with Patches({"textwrap.dedent": lambda name, original: str.upper}).applied():
        assert users.dedent(" a") == " A"
    assert users.dedent(" a") == "a"


class Resize:
    def __init__(self, size):
        self.size = size

    def __call__(self, image):
        return image.resize((self.size, self.size))


def crop_at_random(image):
    left = random.randrange(8)
    return image.crop((left, 0, left + 32, 32))


class Steps:
    """A transform list of the user's own, with a fixed first step and a random second one."""

    def __init__(self, size):
        self.transforms = [Resize(size), crop_at_random, np.array]

    def __call__(self, image):
        for step in self.transforms:
            image = step(image)
        return image


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


@pytest.mark.parametrize("trap", TRAPS)
def test_a_tricky_dataset_keeps_its_bytes_with_cached_decoders(trap, photos):
    dataset = trap(photos, Steps)
    store = new_store()
    assert epochs_of(with_decoders(dataset, store, *PILLOW), dataset) == epochs_of(dataset, dataset)
    assert store.header().entries >= 7


@pytest.mark.parametrize("trap", TRAPS)
def test_a_tricky_dataset_is_refused_the_sample_cache_or_keeps_its_bytes(trap, photos):
    dataset = trap(photos, Steps)
    cached = pasted(dataset, "sample-cache")
    is_refused = trap in ONLY_FOR_DECODERS
    assert (cached is None) == is_refused
    if cached is not None:
        assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)


def reads_a_pair(self, index):
    """Serves as a `__getitem__` that decodes its own photo and a random other one."""
    other = random.randrange(len(self.paths))
    images = [Image.open(self.paths[number % len(self.paths)]) for number in (index, other)]
    return [image.getpixel((0, 0)) for image in images]


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    """Returns the paths of 200 photos that are slow enough to decode for the probe to notice."""
    folder = tmp_path_factory.mktemp("large")
    noise(0, (400, 300)).save(folder / "0.jpg", quality=98, progressive=True)
    for number in range(1, 200):
        (folder / f"{number}.jpg").write_bytes((folder / "0.jpg").read_bytes())
    let_files_age()
    return sorted(folder.iterdir())


def test_only_the_decoder_in_use_is_printed_and_a_drawn_photo_takes_no_room_of_its_own(large_photos):
    found = traits(made(reads_a_pair, paths=large_photos))
    assert found["decoders"] == ["Pillow's JPEG"]
    assert found["decoded_bytes"] == pytest.approx(400 * 300 * 3, rel=0.5)


def filters_and_then_draws(self, index):
    rows = np.sort(np.arange(300_000)[::-1] * (index + 1))
    rows = np.sort(rows % 1001)
    return rows[random.randrange(9)]


def test_the_lines_before_the_first_draw_are_named_with_the_decorator():
    found = traits(made(filters_and_then_draws))
    first = filters_and_then_draws.__code__.co_firstlineno
    assert found["fixed_place"] == f"test_decoder_cache.py:{first + 1}-{first + 2}"
    workload = workload_with(epochs=10, samples=200, traits=found)
    answer = types.SimpleNamespace(settings=Settings(), projected_seconds=1.0)
    (finding,) = remedies.advice(answer, workload, "linux")
    assert finding.message.startswith(found["fixed_place"])
    assert "loadertune decorator" in finding.message
    assert not list(remedies.advice(answer, workload, "win32"))


def test_no_lines_are_named_where_the_first_line_draws(large_photos):
    assert traits(made(reads_a_pair, paths=large_photos))["fixed_place"] == ""
