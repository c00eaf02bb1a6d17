"""A stream in shards on slow storage, split correctly between workers.

loadertune examples/stream.py:Stream
"""

import time

import torch


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, shards=8, records=128, latency=0.002):
        self.shards, self.records, self.latency = shards, records, latency

    def __iter__(self):
        # Without this split, every worker would yield the whole stream.
        info = torch.utils.data.get_worker_info()
        first, stride = (info.id, info.num_workers) if info else (0, 1)
        for shard in range(first, self.shards, stride):
            for record in range(self.records):
                time.sleep(self.latency)  # stands in for a read over the network
                yield torch.full((128,), float(shard * self.records + record))
