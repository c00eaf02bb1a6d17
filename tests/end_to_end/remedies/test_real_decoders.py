"""The caches and the table keep every byte, dtype and stride with the real libraries."""

import functools
import importlib
import io
import os
import random

import numpy as np
import pytest
import torch
from cache_traps import ONLY_FOR_DECODERS, TRAPS
from caches import (
    entries_of,
    epochs_of,
    exactly,
    let_files_age,
    new_store,
    noise,
    pasted,
    while_reading,
    with_decoders,
    write_photos,
)
from dataset_traits import made, traits
from PIL import Image, ImageOps
from torch.utils.data import Subset

pytestmark = pytest.mark.vision
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
MEAN = 0.4, 0.5, 0.6
STD = 0.2, 0.3, 0.25
IMAGES = [noise(seed, (60, 50)) for seed in range(8)]


@pytest.fixture
def T():
    return importlib.import_module("torchvision.transforms")


@pytest.fixture
def v2():
    return importlib.import_module("torchvision.transforms.v2")


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


def with_tables(dataset):
    """Returns the wrapped dataset, and the tables that it has made so far."""
    from loadertune.remedies.byte_table.printed import ByteTables, with_byte_tables

    tables = ByteTables()
    return with_byte_tables(dataset, tables), tables.tables


def first_eight(read, **attributes):
    """Returns a dataset of eight samples, with `read` as its `__getitem__` and with these attributes."""
    return Subset(made(read, **attributes), range(8))


def resize_and_crop(size):
    from torchvision import transforms as T

    return T.Compose([T.Resize(size), T.RandomCrop(32), T.ToTensor(), T.Normalize(MEAN, STD)])


@pytest.mark.parametrize("trap", TRAPS)
def test_a_tricky_dataset_is_refused_a_cached_head_or_keeps_its_bytes(trap, photos):
    dataset = trap(photos, resize_and_crop)
    cached = pasted(dataset, "sample-cache")
    is_refused = trap in ONLY_FOR_DECODERS
    assert (cached is None) == is_refused
    if cached is not None:
        assert cached._head == ["Resize"]
        assert epochs_of(with_tables(cached)[0], dataset) == epochs_of(dataset, dataset)


@pytest.mark.parametrize(
    ("name", "remedies", "head"),
    [
        ("imagenet_train", ("decoder-cache", "byte-table"), None),
        ("imagenet_val", ("sample-cache",), None),
        ("finetune_v2", ("sample-cache", "byte-table"), ["Resize"]),
        ("Segmented", ("decoder-cache", "byte-table"), None),
        ("AlbumentedResized", ("sample-cache",), ["Resize"]),
        ("Mosaic", ("decoder-cache",), None),
        ("Speech", ("decoder-cache",), None),
        ("Volumes", ("sample-cache",), ["LoadImage", "Orientation", "Spacing", "ScaleIntensityRange"]),
    ],
)
def test_a_benchmarks_pipeline_keeps_every_byte(name, remedies, head):
    dataset = getattr(importlib.import_module("decoding"), name)(2 if name == "Volumes" else 12)
    let_files_age()
    cached = pasted(dataset, *remedies)
    assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)
    if head is not None:
        assert cached._head == head
        assert entries_of(cached) == len(dataset)


def at_most_64(image):
    """Shrinks only large images, so a test on small ones would take this step for doing nothing."""
    return image.resize((64, 64)) if max(image.size) > 64 else image


@pytest.mark.parametrize("size", [(33, 21), (32, 20), (1, 9), (90, 70)])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "P"])
def test_a_table_gives_what_its_steps_give(mode, size, T, v2):
    channels = len(mode)
    normalize = [0.3, 0.4, 0.5, 0.6][:channels], [0.21, 0.3, 0.7, 0.1][:channels]
    to_float = v2.ToDtype(torch.float32, scale=True)
    lists = [
        T.Compose([T.ToTensor(), T.Normalize(*normalize)]),
        T.Compose([T.PILToTensor(), T.ConvertImageDtype(torch.float), T.Normalize(*normalize, inplace=True)]),
        T.Compose([T.ToTensor(), T.RandomErasing(1), T.Normalize(*normalize)]),
        T.Compose([T.PILToTensor(), T.ConvertImageDtype(torch.half)]),
        T.Compose([at_most_64, T.RandomHorizontalFlip(), T.ToTensor()]),
        v2.Compose([v2.ToImage(), to_float, v2.Normalize(*normalize)]),
        v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), to_float, v2.ToPureTensor()]),
        v2.Compose(
            [v2.PILToTensor(), v2.Resize((8, 8)), v2.ToDtype(torch.float32), v2.Normalize(*normalize)]
        ),
        v2.Compose([v2.ToImage(), v2.RandomCrop((5, 1)), to_float]),
        v2.Compose([v2.ToImage(), torch.Tensor.contiguous, to_float]),
    ]
    dataset = first_eight(lambda self, i: [steps(noise(i, size, mode)) for steps in lists])
    wrapped, tables = with_tables(dataset)
    assert epochs_of(wrapped, dataset, 1) == epochs_of(dataset, dataset, 1)
    assert any(tables.values()) or 1 in size or mode == "P"


def test_steps_that_are_not_per_byte_stay_out_of_the_table(T):
    firsts = [T.RandomHorizontalFlip(0.001), T.GaussianBlur(3), T.Grayscale(3), ImageOps.autocontrast]
    firsts += [T.Resize(24), T.CenterCrop(24), at_most_64]
    lists = [T.Compose([first, T.ToTensor(), T.Normalize(MEAN, STD)]) for first in firsts]
    dataset = first_eight(lambda self, i: [steps(noise(i, (40 + 9 * i, 40))) for steps in lists])
    wrapped, tables = with_tables(dataset)
    assert epochs_of(wrapped, dataset, 1) == epochs_of(dataset, dataset, 1)
    assert len(tables) == 1


def test_a_table_follows_a_change_to_a_steps_arguments(T):
    normalize = T.Normalize(list(torch.ones(3) / 2), STD)
    steps = T.Compose([T.ToTensor(), normalize])

    def read(self, index):
        normalize.mean[0].fill_(0.5 + random.random() * 1e-5)
        return steps(noise(index))

    dataset = first_eight(read)
    assert epochs_of(with_tables(dataset)[0], dataset) == epochs_of(dataset, dataset)


def test_opencv_and_torchvision_decode_each_file_once_for_each_mode(photos):
    import cv2
    from torchvision import io as vision_io

    def read(self, index):
        path = str(photos[index])
        flags = random.choice([cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE])
        images = [cv2.imread(path, flags), cv2.imdecode(np.fromfile(path, np.uint8), flags)]
        images += [vision_io.decode_image(path), vision_io.decode_jpeg(vision_io.read_file(path), "GRAY")]
        for image in images:
            image[random.randrange(len(image))] = 0
        return images, cv2.imread(path + ".gone")

    names = "cv2.imread", "cv2.imdecode", "torchvision.io.decode_image", "torchvision.io.decode_jpeg"
    dataset = first_eight(read)
    store = new_store()
    assert epochs_of(with_decoders(dataset, store, *names), dataset, 12) == epochs_of(dataset, dataset, 12)
    assert store.header().entries == 8 * 6


@pytest.fixture
def sound(tmp_path):
    """Returns the path of a FLAC file that is old enough to be cached."""
    import soundfile

    path = tmp_path / "sound.flac"
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, (99_000, 2)), 8000)
    let_files_age()
    return path


def test_soundfile_gives_the_same_from_a_path_or_a_stream(sound):
    import soundfile

    def read(self, index):
        stream = io.BytesIO(sound.read_bytes())
        part = soundfile.read(sound, 50, index, dtype="int16")
        return part, soundfile.read(stream), stream.tell(), soundfile.read(sound, out=np.empty((9, 2)))

    dataset = first_eight(read)
    store = new_store()
    assert epochs_of(with_decoders(dataset, store, "soundfile.read"), dataset) == epochs_of(dataset, dataset)
    assert store.header().entries == 8 + 1


def test_a_sound_that_is_read_from_a_random_place_is_not_worth_remembering(sound):
    import soundfile

    dataset = made(lambda self, i: soundfile.read(sound, 40_000, random.randrange(50_000)))
    assert traits(dataset)["decoders"] == []


def reads_with_a_mask(self, index):
    """Serves as a `__getitem__` that passes an image and its mask through albumentations."""
    image = np.array(IMAGES[index])
    result = self.augment(image=image, mask=image[..., 0] // 64)
    return result["image"], result["mask"].long()


def test_albumentations_keeps_its_random_stream_and_follows_its_arguments():
    import albumentations as A

    steps = [A.Resize(24, 24), A.CenterCrop(20, 20), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()]
    dataset = first_eight(reads_with_a_mask, augment=A.Compose(steps, seed=1))
    cached = pasted(dataset, "sample-cache")
    assert cached._head == ["Resize", "CenterCrop"]
    for name, value in [("p", 1), ("height", 30), ("p", 0.5)]:
        setattr(steps[0], name, value)
        assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)


def reads_a_pair(self, index):
    """Serves as a `__getitem__` that passes an image and its target through torchvision's v2 transforms."""
    from torchvision import tv_tensors

    image = IMAGES[index].copy()
    boxes = tv_tensors.BoundingBoxes([[1, 2, 20, 30]], format="XYXY", canvas_size=image.size[::-1])
    image, target = self.transforms(image, {"boxes": boxes, "mask": tv_tensors.Mask(image.convert("L"))})
    return image, target


def test_a_list_of_several_inputs_keeps_its_boxes_and_masks(v2):
    steps = v2.Compose([v2.ToImage(), v2.Resize(16), v2.RandomHorizontalFlip()])
    dataset = first_eight(reads_a_pair, transforms=steps)
    cached = pasted(dataset, "sample-cache")
    assert cached._head == ["ToImage", "Resize"]
    assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)
    assert cached[0][1]["boxes"].canvas_size == dataset[0][1]["boxes"].canvas_size


def test_a_step_of_the_users_ends_the_head_if_it_may_draw(T, photos):
    def rarely_turn(image):
        return image.rotate(random.random()) if image.width > 999 else image

    steps = T.Compose([T.Resize(40), at_most_64, rarely_turn, T.CenterCrop(32), T.RandomCrop(8)])
    dataset = first_eight(lambda self, i: self.transform(Image.open(photos[i % 8])), transform=steps)
    assert traits(dataset)["cached_head"] == ["Resize", "function"]


def test_monais_own_dataset_can_still_invert_a_cached_sample():
    import decoding
    import monai.transforms as M
    from monai.data import Dataset

    steps = [M.LoadImaged("scan", ensure_channel_first=True), M.Spacingd("scan", (4, 4, 6))]
    transform = M.Compose([*steps, M.RandFlipd("scan", 0.5)])
    dataset = Dataset([{"scan": path} for path in decoding.Volumes(2).paths], transform)
    cached = pasted(dataset, "sample-cache")
    assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)
    assert entries_of(cached) == 2
    assert exactly(transform.inverse(cached[0])) == exactly(transform.inverse(cached[0]))


@pytest.mark.parametrize("workers", [0, 2])
def test_monais_loader_reseeds_the_transforms_of_a_wrapped_dataset(workers):
    import monai.transforms as M
    from monai.data import DataLoader, Dataset

    steps = M.Compose([M.ScaleIntensity(), M.RandSpatialCrop((4, 4))])
    dataset = Dataset([np.array(image).transpose(2, 0, 1) for image in IMAGES], steps)

    def three_epochs(reader):
        torch.manual_seed(0)
        loader = DataLoader(reader, batch_size=4, num_workers=workers)
        return [exactly(batch) for _ in range(3) for batch in loader]

    wrapped, _ = with_tables(pasted(dataset, "sample-cache"))
    wrapped[0]
    assert three_epochs(wrapped) == three_epochs(dataset)


def test_a_hook_still_runs_when_torch_keeps_hooks_elsewhere(T, monkeypatch):
    from loadertune.remedies.byte_table import printed

    normalize = T.Normalize(MEAN, STD)
    normalize.register_forward_hook(lambda step, inputs, result: result - result.mean())
    steps = T.Compose([T.ToTensor(), normalize])
    dataset = first_eight(lambda self, i: steps(noise(i)))
    monkeypatch.setattr(printed, "is_hooked", lambda step: False)
    monkeypatch.setattr(printed, "hooks_can_be_seen", functools.cache(printed.hooks_can_be_seen.__wrapped__))
    with pytest.warns(UserWarning, match="hooks has changed"):
        assert epochs_of(with_tables(dataset)[0], dataset, 1) == epochs_of(dataset, dataset, 1)


def test_two_steps_get_two_tables_whatever_their_arguments_are_called(T):
    class Normalize:
        __module__ = T.Normalize.__module__

        def __init__(self, mean):
            self._centre = mean

        def __call__(self, image):
            return image - self._centre

    lists = [T.Compose([T.ToTensor(), Normalize(mean)]) for mean in (0.1, 0.2)]
    dataset = first_eight(lambda self, i: [steps(noise(i)) for steps in lists])
    wrapped, tables = with_tables(dataset)
    assert epochs_of(wrapped, dataset, 1) == epochs_of(dataset, dataset, 1)
    assert len(tables) == 2


def test_another_thread_gets_no_table_during_a_read(T):
    from loadertune.remedies.byte_table.printed import ByteTables, with_byte_tables

    tables = ByteTables()
    with while_reading(lambda dataset: with_byte_tables(dataset, tables)):
        T.Compose([T.ToTensor()])(noise(0))
    assert not tables.tables


def test_nothing_is_cached_once_torchvision_reads_files_undetected(photos, monkeypatch):
    import torchvision

    from loadertune.remedies.caching.printed_files import FILE_WATCHER
    from loadertune.remedies.sample_cache.printed import Cached

    operator = torch.ops.image.read_file
    monkeypatch.setattr(torchvision.io, "read_file", lambda path: operator(path))
    monkeypatch.setattr(FILE_WATCHER, "is_detected", {})
    cached = Cached(made(lambda self, i: torchvision.io.read_file(str(photos[i]))), new_store())
    with pytest.warns(UserWarning, match="read_file has changed"):
        cached[0]
    assert entries_of(cached) == 0


def test_a_list_of_monais_is_run_whole_once_its_helper_is_gone(monkeypatch):
    import monai.transforms as M
    from monai.data import Dataset

    steps = M.Compose([M.ScaleIntensity(), M.RandSpatialCrop((4, 4))])
    dataset = Dataset([np.array(image).transpose(2, 0, 1) for image in IMAGES], steps)
    cached = pasted(dataset, "sample-cache")
    monkeypatch.delattr("monai.transforms.utils.reset_ops_id")
    with pytest.warns(UserWarning, match="Compose has changed"):
        assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)
