"""Something holds all the workers to the same core."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.checks.comparing.indexed import IndexedComparison
from loadertune.checks.comparing.streams import StreamComparison
from loadertune.model.units import listed
from loadertune.results import Finding

_ONE_CORE = 2  # hardware threads


class WorkerAffinity(Check):
    code = "worker-affinity"
    is_about_data = False

    def judge_indexed(self, comparison: IndexedComparison | StreamComparison) -> Iterator[Finding]:
        cores, allowed = comparison.reading.worker_cores, comparison.reading.allowed_cores
        if len(cores) > 1 and len(set(cores)) == 1 and 0 < len(cores[0]) <= min(_ONE_CORE, allowed - 1):
            yield self.problem(
                f"Every worker is held to CPU {listed(list(map(str, cores[0])))}, though the job may use"
                f" {allowed}. That is usually an OpenMP runtime: look at OMP_PROC_BIND and KMP_AFFINITY."
            )

    judge_stream = judge_indexed
