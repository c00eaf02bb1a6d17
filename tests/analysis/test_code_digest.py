"""The digest of a loader's code changes with every edit that reaches the samples, and with no other."""

import itertools
import logging
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from loadertune.analysis import digest
from loadertune.target import PickledObject, parse_target
from loadertune.trial.building.code_digest import code_digest
from loadertune.trial.building.target import build_data, resolve

FILES = {
    "photos.py": '''\
import dataclasses, functools, tempfile, time
import torch
import imaging.filters
from imaging.sizes import SIDE as WIDTH

STARTED = time.time_ns()
GAIN = 2
CONFIG = {"offset": 1}
CONFIG["floor"] = 0
LEARNING_RATE = 0.1

class Base(torch.utils.data.Dataset):
    repeats = 3
    born = time.time_ns()

    def __len__(self):
        return 8 * self.repeats

    @property
    def shift(self):
        return 11

@dataclasses.dataclass
class Crop:
    margin: int = 4
    made: int = time.time_ns()

    def __call__(self, image):
        return image[self.margin :]

@functools.cache
def decode(index, channels=5, at=STARTED):
    return torch.ones(WIDTH, channels) * index

@torch.no_grad()
def normalize(image):
    return image / 255

class Photos(Base):
    def __init__(self, steps):
        self.steps = steps

    def __getitem__(self, index):
        """Reads one photo."""
        from late import sharpen
        image = imaging.filters.blur(decode(index)) * GAIN + CONFIG["offset"] + self.shift
        for step in self.steps:
            image = step(image)
        return sharpen(normalize(image))

def collate(samples):
    return torch.stack(samples)

def make():
    steps = [abs] * 40 + [Crop(), lambda image: image + 13]
    return torch.utils.data.DataLoader(Photos(steps), batch_size=17, collate_fn=collate)

class Model(torch.nn.Module):
    def forward(self, image):
        return image * LEARNING_RATE

def train():
    return Model()
''',
    "imaging/__init__.py": "",
    "imaging/sizes.py": "HALF = 16\nSIDE = 2 * HALF\nUNUSED = 7\n",
    "imaging/filters.py": "def blur(image):\n    return image * 0.5\ndef emboss(image):\n    return -image\n",
    "late.py": "from later import AMOUNT\ndef sharpen(image):\n    return image**AMOUNT\n",
    "later.py": "AMOUNT = 19\n",
}


@pytest.fixture
def digest_after(tmp_path, monkeypatch):
    """Gives a function that makes one edit in a new copy of the project, and returns its digest."""
    copies = itertools.count()

    def digest_after(old="", new="", expression="make", is_live=False):
        folder = tmp_path / str(next(copies))
        (folder / "imaging").mkdir(parents=True)
        if old:
            occurrences = sum(text.count(old) for text in FILES.values())
            assert occurrences == 1
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
        target = parse_target(f"{folder / 'photos.py'}:{expression}")
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "argv", [])
        try:
            named = resolve(target)
            loader = build_data(target, named).data
            if is_live:
                return code_digest(loader, PickledObject("loader", b""), loader)
            return code_digest(loader, target, named)
        finally:
            for name in ("photos", "imaging", "imaging.sizes", "imaging.filters"):
                del sys.modules[name]

    return digest_after


EDITS_TO_SAMPLE_CODE = [
    ("image = step(image)", "image = step(step(image))"),
    ("8 * self.repeats", "9 * self.repeats"),
    ("repeats = 3", "repeats = 4"),
    ("return 11", "return 12"),
    ("image[self.margin :]", "image[: self.margin]"),
    ("margin: int = 4", "margin: int = 5"),
    ("image + 13", "image + 14"),
    ("torch.stack", "torch.cat"),
    ("torch.ones", "torch.zeros"),
    ("channels=5", "channels=6"),
    ("/ 255", "/ 256"),
    ("image * 0.5", "image * 0.6"),
    ("image**AMOUNT", "image*AMOUNT"),
    ("AMOUNT = 19", "AMOUNT = 20"),
    ("GAIN = 2", "GAIN = 3"),
    ('{"offset": 1}', '{"offset": 2}'),
    ('["floor"] = 0', '["offset"] = 0'),
    ("HALF = 16", "HALF = 17"),
]


@pytest.mark.parametrize(("old", "new"), EDITS_TO_SAMPLE_CODE)
def test_an_edit_to_the_sample_code_changes_the_digest(old, new, digest_after):
    assert digest_after(old, new, is_live=True) != digest_after(is_live=True)


@pytest.mark.parametrize("expression", ["make", "make()"])
def test_an_edit_to_the_factory_changes_the_digest(expression, digest_after):
    assert digest_after("batch_size=17", "batch_size=18", expression) != digest_after(expression=expression)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("import torch\n", "import torch  # A comment.\n\n\n"),
        ("        for step in", "\n        # Another.\n        for step in"),
        ("Reads one photo.", "Reads a photo."),
        ("torch.stack(samples)", "torch.stack(\n        samples,\n    )"),
        ("image * LEARNING_RATE", "image + LEARNING_RATE"),
        ("LEARNING_RATE = 0.1", "LEARNING_RATE = 0.2"),
        ("return Model()", "return Model().cuda()"),
        ("UNUSED = 7", "UNUSED = 8"),
        ("return -image", "return image"),
    ],
)
def test_an_edit_that_cannot_affect_samples_leaves_the_digest(old, new, digest_after):
    assert digest_after(old, new) == digest_after()


def test_the_digest_is_a_short_hash_and_imports_nothing(digest_after):
    assert len(bytes.fromhex(digest_after())) == 6
    assert "late" not in sys.modules


def test_a_library_counts_by_its_version(digest_after, monkeypatch):
    before = digest_after()
    monkeypatch.setattr(digest, "_version_of", digest._version_of.__wrapped__)
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert digest_after() != before


CELL = """\
import torch
GAIN = 2
def brighten(image, by=1):
    return torch.clamp(image + by, min=0) if image in {"a", "b"} else image
class Rows:
    length = 8
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        return [brighten(index) * GAIN for _ in range(3)]
"""


def digest_of_cell(text):
    """Runs source that has no file, as a notebook does, and returns the digest of its dataset `Rows`."""
    variables = {"__name__": "a_notebook"}
    exec(compile(text, "<cell>", "exec"), variables)
    return code_digest(DataLoader(variables["Rows"]()), PickledObject("Rows", b""))


@pytest.mark.parametrize(
    ("old", "new"),
    [("GAIN = 2", "GAIN = 3"), ("by=1", "by=2"), ("min=0", "max=0"), ("= 8", "= 9"), ("* GAIN", "+ GAIN")],
)
def test_an_edit_to_code_without_source_changes_the_digest(old, new):
    assert digest_of_cell(CELL.replace(old, new)) != digest_of_cell(CELL)


def test_moving_code_without_source_leaves_the_digest():
    assert digest_of_cell("# A comment.\n\nOTHER = 1\n" + CELL) == digest_of_cell(CELL)


def test_an_object_that_cannot_be_looked_into_gives_no_digest(caplog):
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError

    with caplog.at_level(logging.DEBUG, "loadertune"):
        assert code_digest(DataLoader([Proxy()]), PickledObject("rows", b"")) == ""
    assert "could not be hashed" in caplog.text
