"""Nine pipelines that spend their time decoding, written with the libraries that people use for them.

Each writes its files on first use, in the folder that DECODING_DATA names or else in a temporary one.
"""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

ROOT = Path(os.environ.get("DECODING_DATA", Path(tempfile.gettempdir(), "loadertune-decoding")))
MEAN = 0.485, 0.456, 0.406
STD = 0.229, 0.224, 0.225
PHOTOS = 512


def written_once(name, write):
    """Returns the named data folder. On first use, it calls `write(folder)` to fill the folder."""
    folder = ROOT / name
    marker = ROOT / f"{name}.done"
    if not marker.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write(folder)
        marker.touch()
    return folder


def scene(rng, width, height):
    """Returns an image of random shapes under noise of several scales.

    Saved as a JPEG of 500×375, it takes about as many bytes as a real photo.
    """
    background = tuple(rng.integers(40, 215, 3).tolist())
    image = Image.new("RGB", (width, height), background)
    pen = ImageDraw.Draw(image)
    for _ in range(40):
        centre = rng.random(2) * (width, height)
        corners = centre + rng.normal(0, width / 7, (5, 2))
        pen.polygon(corners.reshape(-1).tolist(), fill=tuple(rng.integers(30, 225, 3).tolist()))

    pixels = np.array(image, np.float32)
    for scale in (1, 2, 4, 16, 64):
        shape = height // scale + 1, width // scale + 1
        brightness = 9 * rng.standard_normal((*shape, 1), np.float32)
        colour = 3 * rng.standard_normal((*shape, 3), np.float32)
        noise = Image.fromarray((128 + brightness + colour).astype(np.uint8))
        pixels += np.asarray(noise.resize((width, height), Image.BILINEAR), np.float32) - 128
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def photo_folder(count=PHOTOS, width=500, height=375):
    """Returns a folder of generated JPEG files in ten class folders, and writes them on first use.

    A quarter of the photos are upright, half have no chroma subsampling, and one in a hundred is grey.
    """

    def write(folder):
        rng = np.random.default_rng(0)
        # Scenes are slow to draw, so the photos are crops of a few.
        scene_count = 4 if width > 999 else 16
        scenes = [scene(rng, int(1.2 * width), int(1.3 * height)) for _ in range(scene_count)]
        for number in range(count):
            left, top = rng.integers(0, width // 10, 2)
            bottom = top + int(height * rng.uniform(0.88, 1.12))
            photo = scenes[number % len(scenes)].crop((left, top, left + width, bottom))
            if number % 4 == 0:
                photo = photo.transpose(Image.ROTATE_90)
            if number % 100 == 99:
                photo = photo.convert("L")
            path = folder / f"class{number % 10}" / f"{number}.jpg"
            path.parent.mkdir(exist_ok=True)
            photo.save(path, quality=92, subsampling=2 if number % 4 > 1 else 0)

    return written_once(f"photos-{count}-{width}", write)


def photo_paths(count):
    """Returns the sorted paths of this many generated photos."""
    return sorted(map(str, photo_folder(count).glob("*/*.jpg")))


def to_floats():
    """Returns the usual last transforms, which turn an image into a normalised tensor."""
    return [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def imagenet_train(count=PHOTOS):
    """Returns an ImageFolder with ImageNet's training transforms, of which the first is already random."""
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *to_floats()]
    return ImageFolder(photo_folder(count), transforms.Compose(steps))


def imagenet_val(count=PHOTOS):
    """Returns an ImageFolder with ImageNet's validation transforms, of which none is random."""
    steps = [transforms.Resize(256), transforms.CenterCrop(224), *to_floats()]
    return ImageFolder(photo_folder(count), transforms.Compose(steps))


def finetune_v2(count=PHOTOS):
    """Returns an ImageFolder with torchvision's v2 transforms, which resize before they crop at random."""
    from torchvision.transforms import v2

    steps = [v2.Resize(256), v2.RandomCrop(224), v2.RandomHorizontalFlip()]
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return ImageFolder(photo_folder(count), v2.Compose(steps))


def large_resized(count=64):
    """Returns an ImageFolder of 2000×1500 photos, which are made much smaller before a random crop."""
    steps = [transforms.Resize(256), transforms.RandomCrop(224), transforms.RandomHorizontalFlip()]
    return ImageFolder(photo_folder(count, 2000, 1500), transforms.Compose(steps + to_floats()))


class Files(Dataset):
    """The base of the datasets that have one sample for each file in `self.paths`."""

    def __len__(self):
        return len(self.paths)


class Segmented(Files):
    """A segmentation dataset, which resizes a photo and its PNG mask, and then crops and flips both alike."""

    def __init__(self, count=PHOTOS):
        self.paths = photo_paths(count)
        self.masks = written_once(f"masks-{count}", self.write_masks)
        self.transform = transforms.Compose(to_floats())

    def write_masks(self, folder):
        """Writes 32 PNG masks, whose classes follow the coarse brightness of the first photos."""
        for number, path in enumerate(self.paths[:32]):
            coarse = Image.open(path).convert("L").reduce(16)
            classes = coarse.point(lambda value: value // 32)
            classes.resize((500, 375), Image.NEAREST).save(folder / f"{number}.png")

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB").resize((288, 288), Image.BILINEAR)
        mask = Image.open(self.masks / f"{index % 32}.png").resize((288, 288), Image.NEAREST)
        left = random.randrange(32)
        top = random.randrange(32)
        box = left, top, left + 256, top + 256
        image = image.crop(box)
        mask = mask.crop(box)
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
            mask = mask.transpose(Image.FLIP_LEFT_RIGHT)
        return self.transform(image), torch.from_numpy(np.array(mask))


class AlbumentedResized(Files):
    """Decodes photos with OpenCV, and then resizes and augments them with albumentations."""

    def __init__(self, count=PHOTOS):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations as A

        self.paths = photo_paths(count)
        steps = [A.Resize(224, 224), A.HorizontalFlip(), A.Affine(rotate=(-15, 15))]
        steps += [A.RandomBrightnessContrast(), A.Normalize(), A.ToTensorV2()]
        self.augment = A.Compose(steps, seed=0)

    def __getitem__(self, index):
        import cv2

        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return self.augment(image=image)["image"], index % 10


class Mosaic(Files):
    """Tiles each photo with three random others, as YOLO does. It picks them before it reads any."""

    def __init__(self, count=PHOTOS):
        self.paths = photo_paths(count)

    def __getitem__(self, index):
        import cv2

        indices = [index, *random.choices(range(len(self)), k=3)]
        tiles = [cv2.resize(cv2.imread(self.paths[other]), (160, 160)) for other in indices]
        mosaic = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
        return torch.from_numpy(mosaic), index % 10


class Speech(Files):
    """An audio dataset, which resamples a FLAC file, crops it at random, and returns a masked spectrogram."""

    def __init__(self, count=256):
        import scipy.signal  # noqa: F401, so that no worker is charged for this import

        self.count = count
        folder = written_once(f"speech-{count}", self.write_sounds)
        self.paths = sorted(map(str, folder.glob("*.flac")))
        self.window = torch.hann_window(400)
        distances = (torch.arange(201) - torch.logspace(0, 2.3, 80)[:, None]).abs()
        self.filters = (1 - distances / 3).clamp(min=0)

    def write_sounds(self, folder):
        """Writes FLAC files of 4 to 8 seconds, each of a pulsing tone with some noise."""
        import soundfile

        rng = np.random.default_rng(0)
        for number in range(self.count):
            times = np.arange(int(44_100 * rng.uniform(4, 8))) / 44_100
            tone = np.sin(2 * np.pi * rng.uniform(90, 300) * times) * np.sin(7 * times) ** 2
            soundfile.write(folder / f"{number}.flac", 0.3 * tone + rng.normal(0, 0.005, len(times)), 44_100)

    def __getitem__(self, index):
        import scipy.signal
        import soundfile

        wave, rate = soundfile.read(self.paths[index], dtype="float32")
        wave = scipy.signal.resample_poly(wave, 16_000, rate)
        start = random.randrange(len(wave) - 48_000)
        crop = torch.from_numpy(wave[start : start + 48_000] * random.uniform(0.5, 1))
        power = torch.stft(crop, 400, 160, window=self.window, return_complex=True).abs() ** 2
        bands = (self.filters @ power + 1e-6).log()
        lowest = random.randrange(70)
        bands[lowest : lowest + 10] = 0
        return bands, index % 10


class Volumes(Files):
    """A dataset of gzipped NIfTI scans, with the transforms of MONAI's spleen tutorial."""

    def __init__(self, count=8):
        import monai.transforms as M

        self.count = count
        folder = written_once(f"volumes-{count}", self.write_scans)
        self.paths = sorted(map(str, folder.glob("*.gz")))
        steps = [M.LoadImage(ensure_channel_first=True), M.Orientation("RAS"), M.Spacing((1.5, 1.5, 2.0))]
        steps += [M.ScaleIntensityRange(-57, 164, 0, 1, clip=True)]
        steps += [M.RandSpatialCrop((64, 64, 64)), M.RandFlip(0.5, 0)]
        self.transform = M.Compose(steps)

    def write_scans(self, folder):
        """Writes gzipped NIfTI scans of random blocks under noise."""
        import nibabel

        rng = np.random.default_rng(0)
        for number in range(self.count):
            organs = np.kron(rng.normal(40, 90, (16, 16, 6)), np.ones((16, 16, 10)))
            scan = (organs + rng.normal(0, 12, organs.shape)).astype(np.int16)
            image = nibabel.Nifti1Image(scan, np.diag([1.0, 1.0, 3.0, 1.0]))
            nibabel.save(image, folder / f"{number}.nii.gz")

    def __getitem__(self, index):
        return self.transform(self.paths[index])
