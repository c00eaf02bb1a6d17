"""Gives each worker's copy of a generator a state of its own. torch does that only for the global ones."""

from loadertune.findings.data import DUPLICATED_SAMPLES, REPEATED_RANDOMNESS
from loadertune.remedies.base import Remedy
from loadertune.remedies.code import Code, printed_code
from loadertune.results import Settings, Workload


class Reseed(Remedy):
    name = "reseed"
    does = "gives each worker's random generators a state of their own"
    changes = "loading"
    cures = REPEATED_RANDOMNESS.code
    # A stream may count on equal generators to shuffle alike in every worker before it takes its share.
    may_cause = (DUPLICATED_SAMPLES.code,)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        codes = [printed_code(__name__)]
        if workload.torch_generators:
            codes.append(printed_code(__name__, "printed_torch"))
        return codes
