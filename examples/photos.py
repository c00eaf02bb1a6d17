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
    """Writes blurred noise, tinted by class, once."""
    for number in range(count):
        path = GENERATED / f"class{number % CLASSES}" / f"{number}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng(number).integers(0, 192, (120, 160, 3), dtype=np.uint8)
            pixels[..., number % CLASSES :] += 48
            image = Image.fromarray(pixels).filter(ImageFilter.SMOOTH).resize((640, 480))
            draft = path.with_suffix(f".{os.getpid()}")
            image.save(draft, "JPEG", quality=90)
            draft.replace(path)
    return GENERATED


class Photos(torch.utils.data.Dataset):
    """Each photo's class is the folder that it is in."""

    def __init__(self, folder=None, size=128):
        root = Path(folder).expanduser() if folder else generate()
        self.paths = sorted(path for path in root.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        self.labels = {name: label for label, name in enumerate(sorted({p.parent for p in self.paths}))}
        self.size = size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        with Image.open(path) as photo:
            side = min(photo.size) * random.uniform(0.6, 1.0)
            left, top = (random.uniform(0, length - side) for length in photo.size)
            box = (left, top, left + side, top + side)
            crop = photo.convert("RGB").resize((self.size, self.size), Image.BICUBIC, box)
        if random.random() < 0.5:
            crop = ImageOps.mirror(crop)
        crop = ImageEnhance.Contrast(crop).enhance(random.uniform(0.8, 1.2))
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1), self.labels[path.parent]
