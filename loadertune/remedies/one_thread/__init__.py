"""Holds BLAS and OpenCV to one thread in each worker. torch does that only for its own operations."""

from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import Costs, StartCost
from loadertune.model.trial_figures import cpu_per_batch, receiving_share
from loadertune.remedies.base import Remedy
from loadertune.results import Settings, Trial, Workload


class OneThread(Remedy):
    name = "one-thread"
    does = "holds BLAS and OpenCV to one thread in each worker"
    changes = "loading"
    libraries = ("cv2",)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        uses_opencv = "cv2" in workload.thread_controls
        return [printed_code(__name__, "printed_opencv")] * uses_opencv + [printed_code(__name__)]

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        return workload.threaded

    def is_shown_by(self, trial: Trial, in_process: Trial | None) -> bool:
        """Workers use far more CPU than the same batch takes in-process, and not for the hand-over."""
        alone = cpu_per_batch(in_process)[0] if in_process else 0.0
        return cpu_per_batch(trial)[1] > 1.5 * alone + 0.005 and receiving_share(trial) < 0.1

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        cold, warm = (replace(cost, cpu=min(cost.cpu, cost.seconds)) for cost in (costs.cold, costs.warm))
        return replace(costs, cold=cold, warm=warm)
