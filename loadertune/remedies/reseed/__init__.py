"""Gives each worker's copy of a generator a state of its own. torch does that only for the global ones."""

from loadertune.findings.data import DUPLICATED_SAMPLES, REPEATED_RANDOMNESS
from loadertune.remedies.base import Remedy
from loadertune.remedies.code import Code, printed_code
from loadertune.results import Settings, Workload

_SAMPLERS_OF_NUMBERS = ("SequentialSampler", "RandomSampler", "WeightedRandomSampler", "DistributedSampler")


class Reseed(Remedy):
    """Reseeds the dataset's own random generators in each worker, so that workers draw differently."""

    name = "reseed"
    does = "gives each worker's random generators a state of their own"
    changes = "loading"
    cures = REPEATED_RANDOMNESS.code
    # A stream may count on equal generators to shuffle alike in every worker before it takes its share.
    may_cause = (DUPLICATED_SAMPLES.code,)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the code that reseeds the kinds of random generator that the dataset has.

        If the dataset builds its generators on first use, the code reads one sample before it reseeds.
        """
        codes = []
        if workload.lazy_generators and _may_read_a_sample_first(workload):
            codes.append(printed_code(__name__, "printed_first_use"))
        codes.append(printed_code(__name__))
        if workload.torch_generators:
            codes.append(printed_code(__name__, "printed_torch"))
        return codes


def _may_read_a_sample_first(workload: Workload) -> bool:
    """Returns True if our worker_init_fn can safely read `dataset[n]`, to make it build its generators.

    The dataset must take any whole number, and need no `worker_init_fn` of the user's to run before.
    """
    takes_numbers = not workload.stream and workload.sampler in _SAMPLERS_OF_NUMBERS
    return takes_numbers and not workload.has_worker_init
