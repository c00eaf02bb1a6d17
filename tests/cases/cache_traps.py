"""Datasets that are written to trick a cache of decoded or resized photos into serving wrong data.

`make_transform(size)` gives a list whose first step resizes, and whose second crops at random. The tests call
a dataset's `between` method before each epoch, to change the dataset as training code might.
"""

import random

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch.utils.data import Dataset

CLOCK = [0]


class Photos(Dataset):
    """An ordinary dataset of photos, which is safe to cache. The traps are variations of it."""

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
    """Reads a random photo for one index only, so that sample differs from one epoch to the next."""

    def __getitem__(self, index):
        chosen = random.randrange(len(self)) if index == 3 else index
        return self.transform(Image.open(self.paths[chosen]).convert("RGB")), index


class InPlace(Photos):
    """Draws a random shape onto the decoded image itself, which would spoil a cached copy of it."""

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image.load()
        ImageDraw.Draw(image).ellipse((0, 0, random.randrange(60), 60), fill=random.randrange(255))
        return self.transform(image.convert("RGB")), index


class Drafted(Photos):
    """Asks the decoder for a random size, so one file decodes to different images."""

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image.draft("RGB", random.choice([(20, 20), (300, 300)]))
        return self.transform(ImageOps.exif_transpose(image).convert("RGB")), index


class ByEpoch(Photos):
    """Rotates each photo by an angle that the training code changes between epochs."""

    turns = 0

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image.rotate(10 * self.turns)), index

    def between(self, epoch):
        self.turns = epoch


class Inherited(Photos):
    """Wraps its parent's `__getitem__`, so the transform is not called in its own."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + 1


class Rewritten(Photos):
    """Overwrites one of its files before each epoch."""

    def between(self, epoch):
        Image.new("RGB", (64, 64), (80 * epoch, 0, 0)).save(self.paths[0])


class NewTransform(Photos):
    """Replaces its whole transform with one of another size before each epoch."""

    def between(self, epoch):
        self.transform = self.make_transform(40 + epoch)


class Progressive(Photos):
    """Changes the size of its existing resize step before each epoch."""

    def between(self, epoch):
        self.transform.transforms[0].size = 40 + 8 * epoch


class Reordered(Photos):
    """Swaps its transforms from the second epoch on, so that the random crop comes before the resize."""

    def between(self, epoch):
        self.transform = self.make_transform(40)
        if epoch > 0:
            steps = self.transform.transforms
            steps[0], steps[1] = steps[1], steps[0]


class ByGlobal(Photos):
    """Rotates each photo by an angle that depends on a global, which changes between epochs."""

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image.rotate(10 * CLOCK[0])), index

    def between(self, epoch):
        CLOCK[0] = epoch


class FreshGenerator(ByGlobal):
    """Rotates some photos at random, with a generator that is made on the spot and so cannot be watched.

    The seed includes the epoch, which stands in for the system's entropy and keeps the test repeatable.
    """

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        if 0 < index < 7:
            image = image.rotate(int(np.random.default_rng([index, CLOCK[0]]).integers(90)))
        return self.transform(image), index


class ClosedAfterwards(Photos):
    """Uses the opened image again after the transform, inside the `with` block that closes it."""

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return {"image": self.transform(image), "size": image.size}


class EditedAfterwards(Photos):
    """Edits the transform's output in place, for one index only."""

    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]))
        if index == 5:
            image[0] = 0
        return image, index


class TwoViews(Photos):
    """Transforms one opened image twice, as contrastive learning does."""

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        return self.transform(image), self.transform(image)


TRAPS = [
    Photos,
    RareBranch,
    InPlace,
    Drafted,
    ByEpoch,
    Inherited,
    Rewritten,
    NewTransform,
    Progressive,
    Reordered,
    ByGlobal,
    FreshGenerator,
    ClosedAfterwards,
    EditedAfterwards,
    TwoViews,
]
ONLY_FOR_DECODERS = [RareBranch, InPlace, Drafted, FreshGenerator, EditedAfterwards, TwoViews]
