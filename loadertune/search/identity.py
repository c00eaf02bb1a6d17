"""Lists what must be the same in two runs for one study to hold the timings of both."""

from loadertune.options import Options
from loadertune.results import Machine, Workload
from loadertune.results.workload import identity_of
from loadertune.target import Script


def identity(options: Options, workload: Workload, machine: Machine) -> dict[str, str]:
    """Returns the facts about the workload and the machine that must match for saved timings to be reused.

    Study files store these keys, and the error for a study that does not match shows them to the user.
    """
    loader = None
    if isinstance(options.target, Script):
        loader = options.target.loader
    python_minor_version, _, _patch = machine.python.rpartition(".")
    facts = {
        **identity_of(workload),
        "--loader": loader,
        "--batches": options.batches,
        "--cache": options.cache,
        "--device": options.device,
        "--like": options.like,
        "platform": f"{machine.platform} {machine.processor}",
        "cores": machine.cpus,
        "memory in GB": round(machine.memory_total / 2**30),
        "accelerator": machine.accelerator,
        "Python": python_minor_version,
        "torch": machine.torch,
    }
    return {name: str(value) for name, value in facts.items()}
