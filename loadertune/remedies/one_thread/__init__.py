"""Holds BLAS and OpenCV to one thread in each worker. torch does that only for its own operations."""

from dataclasses import replace

from loadertune.remedies.base import Remedy
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import BatchCost, Costs, StartCost
from loadertune.results import Settings, Trial, Workload
from loadertune.results.trial_figures import cpu_per_batch, receiving_share

# A worker is taken to run too many threads if a batch takes more CPU time there than these allow.
_CPU_RATIO_TO_IN_PROCESS = 1.5
_CPU_SLACK_SECONDS = 0.005
_BUSY_RECEIVER = 0.1  # Above this share of time spent receiving, the hand-over explains the extra CPU time.


def _on_one_core(cost: BatchCost) -> BatchCost:
    """Returns a batch's cost with its CPU time capped at its wall time, as if it had only one thread."""
    return replace(cost, cpu=min(cost.cpu, cost.seconds))


class OneThread(Remedy):
    """Limits BLAS and OpenCV to one thread in each worker, so that workers do not fight for cores."""

    name = "one-thread"
    does = "holds BLAS and OpenCV to one thread in each worker"
    changes = "loading"
    libraries = ("cv2",)

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        """Returns the reason that limiting threads could gain nothing here, or else None.

        OMP_NUM_THREADS=1 already does that for BLAS. OpenCV may ignore the variable, and so does any library
        whose threads were seen at work.
        """
        has_other_threads = workload.threaded or "cv2" in workload.thread_controls
        if workload.one_openmp_thread and not has_other_threads:
            return "OMP_NUM_THREADS=1 already holds each worker to one thread"
        return super().why_useless(settings, workload)

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True if reading a sample was seen to use several threads."""
        return workload.threaded

    def symptom_shows_in(self, trial: Trial, in_process: Trial | None) -> bool:
        """Returns True if a batch takes far more CPU in workers than without, and sending is not why.

        That suggests that the workers' BLAS or OpenCV threads fight for cores. `in_process` is a timed trial
        without workers, if one has run.
        """
        if in_process is None:
            # Without a trial to compare with, any costly batch would look like too many threads.
            return False
        cpu_in_process, _ = cpu_per_batch(in_process)
        _, cpu_in_workers = cpu_per_batch(trial)
        usual_cpu = _CPU_RATIO_TO_IN_PROCESS * cpu_in_process + _CPU_SLACK_SECONDS
        return cpu_in_workers > usual_cpu and receiving_share(trial) < _BUSY_RECEIVER

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        return replace(costs, cold=_on_one_core(costs.cold), warm=_on_one_core(costs.warm))

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the code that limits BLAS, and that for OpenCV too if the dataset has imported it."""
        codes = []
        if "cv2" in workload.thread_controls:
            codes.append(printed_code(__name__, "printed_opencv"))
        codes.append(printed_code(__name__))
        return codes
