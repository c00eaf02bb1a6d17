"""Every remedy, and a workload that suits each."""

from helpers import workload_with

from loadertune.remedies import REMEDIES, usable
from loadertune.remedies.decoder_cache.decoders import DECODERS
from loadertune.results import CONTEXTS, BatchShape, Settings, Traits

KINDS = {type(remedy): remedy for remedy in REMEDIES.values()}.values()
PLAIN = workload_with(import_seconds=1.0, batch=BatchShape(4096, 4096, 2, 2))
LARGE = PLAIN.but(batch=BatchShape(2 << 20, 2 << 20, 2, 1), epochs=3, batch_size=64, wraps=True)
DECODES = Traits(decoders=list(DECODERS), table_saving=1e-4)
WORKLOADS = [
    LARGE.but(cache_bytes=1 << 30, traits=traits) for traits in (DECODES, Traits(batch_seconds=1e-4))
]


def suiting(remedy, **facts):
    """Settings with it in the first start method that it suits, and a workload for them."""
    plain = [*(Settings(2, context) for context in CONTEXTS), Settings()]
    settings, workload = next((s, w) for s in plain for w in WORKLOADS if usable(remedy.name, s, w, "linux"))
    return settings.adding(remedy.name), workload.but(**facts)
