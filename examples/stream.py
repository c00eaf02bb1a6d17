"""A stream in shards on slow storage, split correctly between workers.

loadertune examples/stream.py:Stream
"""

import time

import torch


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, shards=8, records=128, latency=0.002):
        self.shards = shards
        self.records = records  # Each shard holds this many records.
        self.latency = latency  # Reading one record takes this many seconds.

    def __iter__(self):
        # Without this split, every worker would yield the whole stream.
        shards = range(self.shards)
        worker = torch.utils.data.get_worker_info()
        if worker is not None:
            shards = shards[worker.id :: worker.num_workers]
        for shard in shards:
            for record in range(self.records):
                time.sleep(self.latency)  # This stands in for a read over the network.
                yield torch.full((128,), float(shard * self.records + record))
