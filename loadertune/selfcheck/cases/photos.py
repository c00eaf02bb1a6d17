"""Defines a dataset of JPEG files with torchvision's transforms, on which the self-check tries the caches."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

FOLDER = Path(__file__).with_name("jpegs")
COUNT = 128


def write_files() -> None:
    """Writes the JPEG files of random pixels that the Photos dataset reads."""
    FOLDER.mkdir(exist_ok=True)
    generator = np.random.default_rng(0)
    for index in range(COUNT):
        pixels = generator.integers(0, 256, (384, 384, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(FOLDER / f"{index}.jpg")


class Photos(Dataset[Any]):
    """Decodes and transforms a JPEG file for each sample.

    No step is random, so a cache may keep any result.
    """

    def __init__(self) -> None:
        self.paths = sorted(FOLDER.glob("*.jpg"))
        self.transform = transforms.Compose(
            [
                transforms.CenterCrop(320),
                transforms.ToTensor(),
                transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
            ]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), index


if __name__ == "__main__":
    write_files()
