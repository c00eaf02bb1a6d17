"""Gives each worker's copy of a generator a state of its own. torch does that only for the global ones."""

from loadertune.model.code import Code, printed_code
from loadertune.remedies.base import Remedy
from loadertune.results import Settings, Workload


class Reseed(Remedy):
    name = "reseed"
    does = "gives each worker's random generators a state of their own"
    changes = "loading"
    cures = "repeated-randomness"
    may_cause = ("duplicated-samples",)  # where the generator also keeps the workers' shuffles alike

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        has_torchs = workload.torch_generators
        return [printed_code(__name__)] + [printed_code(__name__, "printed_torch")] * has_torchs
