"""Every remedy, and a workload that suits each."""

from helpers import workload_with

from loadertune.remedies import REMEDIES, usable
from loadertune.remedies.decoder_cache.decoders import DECODERS
from loadertune.results import CONTEXTS, BatchShape, Settings, Traits

# This holds one remedy of each class, since some classes come in several sizes.
KINDS = {type(remedy): remedy for remedy in REMEDIES.values()}.values()
PLAIN = workload_with(import_seconds=1.0, batch=BatchShape(4096, 4096, 2, 2))
LARGE = PLAIN.but(batch=BatchShape(2 << 20, 2 << 20, 2, 1), epochs=3, batch_size=64, wraps=True)
DECODES = Traits(decoders=list(DECODERS), table_saving=1e-4)
WORKLOADS = [
    LARGE.but(cache_bytes=1 << 30, traits=DECODES),
    LARGE.but(cache_bytes=1 << 30, traits=Traits(batch_seconds=1e-4)),
]


def suiting(remedy, **facts):
    """Returns settings that include the remedy, and a workload for which those settings are usable on Linux.

    The settings have two workers with the first start method that suits the remedy, or else no workers.
    `facts` are set on the workload.
    """
    candidates = [Settings(2, context) for context in CONTEXTS]
    candidates.append(Settings())
    for settings in candidates:
        for workload in WORKLOADS:
            if usable(remedy.name, settings, workload, "linux"):
                return settings.adding(remedy.name), workload.but(**facts)
    raise AssertionError(f"No example suits {remedy.name}.")
