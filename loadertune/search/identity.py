"""Lists what must be the same in two runs for one study to hold the timings of both."""

from loadertune.options import Options
from loadertune.results import Machine, Workload
from loadertune.results.workload import identity_of
from loadertune.target import Script


def identity(options: Options, workload: Workload, machine: Machine) -> dict[str, str]:
    """Studies save these names, and a refusal shows them to the user."""
    loader = options.target.loader if isinstance(options.target, Script) else None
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
        "Python": machine.python.rpartition(".")[0],
        "torch": machine.torch,
    }
    return {name: str(value) for name, value in facts.items()}
