import time

import torch
from plain import Slow


def slowly(row):
    time.sleep(0.01)
    return row


def hugging_face():
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(range(512))})
    return datasets.DatasetDict(train=rows.with_transform(slowly), test=rows.select([0]))


def web_loader():
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(f"shard{shard}.tar") as writer:
            for number in range(32):
                writer.write({"__key__": f"{shard}-{number}", "cls": number})
    shards = webdataset.WebDataset("shard{0..3}.tar", shardshuffle=False)
    return webdataset.WebLoader(
        shards.decode().to_tuple("cls").map(slowly).batched(8), batch_size=None
    ).shuffle(4)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Slow(256), batch_size=8, shuffle=True, generator=torch.Generator())
    loader.load_state_dict(loader.state_dict())  # as on resuming
    return loader
