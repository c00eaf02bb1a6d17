"""Datasets that are written to make a cache of decoded or resized photos serve wrong data.

`make_transform(size)` gives a list whose first step resizes, and whose second crops at random.
"""

import random

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch.utils.data import Dataset

CLOCK = [0]


class Photos(Dataset):
    def __init__(self, paths, make_transform):
        self.paths = paths
        self.make_transform = make_transform
        self.transform = make_transform(40)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), index


class RareBranch(Photos):
    def __getitem__(self, index):
        chosen = random.randrange(len(self)) if index == 3 else index
        return self.transform(Image.open(self.paths[chosen]).convert("RGB")), index


class InPlace(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image.load()
        ImageDraw.Draw(image).ellipse((0, 0, random.randrange(60), 60), fill=random.randrange(255))
        return self.transform(image.convert("RGB")), index


class Drafted(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image.draft("RGB", random.choice([(20, 20), (300, 300)]))
        return self.transform(ImageOps.exif_transpose(image).convert("RGB")), index


class ByEpoch(Photos):
    turns = 0

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image.rotate(10 * self.turns)), index

    def between(self, epoch):
        self.turns = epoch


class Inherited(Photos):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + 1


class Rewritten(Photos):
    def between(self, epoch):
        Image.new("RGB", (64, 64), (80 * epoch, 0, 0)).save(self.paths[0])


class NewTransform(Photos):
    def between(self, epoch):
        self.transform = self.make_transform(40 + epoch)


class Progressive(Photos):
    def between(self, epoch):
        self.transform.transforms[0].size = 40 + 8 * epoch


class Reordered(Photos):
    """From the second epoch on, the random crop comes before the resize."""

    def between(self, epoch):
        self.transform = self.make_transform(40)
        if epoch > 0:
            steps = self.transform.transforms
            steps[0], steps[1] = steps[1], steps[0]


class ByGlobal(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image.rotate(10 * CLOCK[0])), index

    def between(self, epoch):
        CLOCK[0] = epoch


class FreshGenerator(ByGlobal):
    """Its generator is made on the spot, so it cannot be watched. The clock stands in for its entropy."""

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        if 0 < index < 7:
            image = image.rotate(int(np.random.default_rng([index, CLOCK[0]]).integers(90)))
        return self.transform(image), index


class ClosedAfterwards(Photos):
    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return {"image": self.transform(image), "size": image.size}


class EditedAfterwards(Photos):
    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]))
        if index == 5:
            image[0] = 0
        return image, index


class TwoViews(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        return self.transform(image), self.transform(image)


TRAPS = [
    *(Photos, RareBranch, InPlace, Drafted, ByEpoch, Inherited, Rewritten, NewTransform, Progressive),
    *(Reordered, ByGlobal, FreshGenerator, ClosedAfterwards, EditedAfterwards, TwoViews),
]
ONLY_FOR_DECODERS = [RareBranch, InPlace, Drafted, FreshGenerator, EditedAfterwards, TwoViews]
