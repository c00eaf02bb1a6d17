"""A folder of JPEG files, decoded and augmented as for image classification.

loadertune examples/photos.py:Photos
loadertune "examples/photos.py:Photos('/path/to/your/photos')"
"""

import os
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

GENERATED = Path(__file__).parent / "generated"
CLASSES = 4


def generate(count=512):
    """Writes sample photos of blurred noise, tinted by class, unless they exist. Returns their folder."""
    for number in range(count):
        label = number % CLASSES
        path = GENERATED / f"class{label}" / f"{number}.jpg"
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 192, (120, 160, 3), dtype=np.uint8)
        pixels[..., label:] += 48  # Each class brightens a different set of colour channels.
        blurred = Image.fromarray(pixels).filter(ImageFilter.SMOOTH)
        image = blurred.resize((640, 480))
        # The file is renamed once it is whole, so that another process never reads half a photo.
        partial = path.with_suffix(f".{os.getpid()}")
        image.save(partial, "JPEG", quality=90)
        partial.replace(path)
    return GENERATED


class Photos(torch.utils.data.Dataset):
    """Gives a random square crop of each JPEG file in a folder, with its label.

    Each photo's class is the subfolder that it is in. With no folder, the dataset generates sample photos.
    """

    def __init__(self, folder=None, size=128):
        root = Path(folder).expanduser() if folder else generate()
        self.paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        class_folders = sorted({path.parent for path in self.paths})
        self.labels = {class_folder: label for label, class_folder in enumerate(class_folders)}
        self.size = size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        with Image.open(path) as photo:
            width, height = photo.size
            side = min(width, height) * random.uniform(0.6, 1.0)
            left = random.uniform(0, width - side)
            top = random.uniform(0, height - side)
            box = (left, top, left + side, top + side)
            crop = photo.convert("RGB").resize((self.size, self.size), Image.BICUBIC, box)
        if random.random() < 0.5:
            crop = ImageOps.mirror(crop)
        crop = ImageEnhance.Contrast(crop).enhance(random.uniform(0.8, 1.2))
        pixels = torch.from_numpy(np.array(crop))
        channels_first = pixels.permute(2, 0, 1)
        return channels_first, self.labels[path.parent]
