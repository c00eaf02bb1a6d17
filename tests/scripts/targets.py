"""Functions that return the datasets and loaders of other libraries, for tests to tune as a TARGET."""

import time

import torch
from plain import Slow


def slowly(row):
    """Returns the row unchanged after 10 ms."""
    time.sleep(0.01)
    return row


def hugging_face():
    """Returns a Hugging Face DatasetDict whose training split is slow to read."""
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(512))})
    return datasets.DatasetDict(train=rows.with_transform(slowly), test=rows.select([0]))


def web_loader():
    """Writes four tar shards, and returns a WebLoader that has a further stage after its DataLoader."""
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(f"shard{shard}.tar") as writer:
            for number in range(32):
                writer.write({"__key__": f"{shard}-{number}", "cls": number})
    shards = webdataset.WebDataset("shard{0..3}.tar", shardshuffle=False)
    batches = shards.decode().to_tuple("cls").map(slowly).batched(8)
    return webdataset.WebLoader(batches, batch_size=None).shuffle(4)


def stateful():
    """Returns torchdata's StatefulDataLoader, with a state loaded as if training were being resumed."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Slow(256), batch_size=8, shuffle=True, generator=torch.Generator())
    loader.load_state_dict(loader.state_dict())
    return loader
