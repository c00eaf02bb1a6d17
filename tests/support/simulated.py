"""Helpers for the tests that tune on a simulated machine."""

from simulated_machine import SimulatedLoader, SimulatedMachine
from simulation import LOADS

from loadertune.results import BatchShape, Finding

# No speed-up suits a batch as small as this, which spares most tests the planning of them.
SMALL_BATCH = BatchShape(1 << 19, 1 << 19, 1)


def loader_of(load, cores, bans=(), seed=0, noise=0.02, epochs=3, **facts):
    """Returns a simulated loader for `load`, which is a Load or the name of one.

    `bans` rule out settings before anything is measured. `facts` are set on the loader's workload.
    """
    facts.setdefault("batch", SMALL_BATCH)
    loader = SimulatedLoader(LOADS.get(load, load), cores, seed, noise, epochs, **facts)
    if bans:
        loader.findings = (Finding("error", "It is known to fail.", bans=tuple(bans)),)
    return loader


def on(load, cores, contexts=("fork", "forkserver", "spawn"), **about_the_loader):
    """Returns a simulated machine with these cores and start methods, and one loader with this load."""
    return SimulatedMachine(loader_of(load, cores, **about_the_loader), contexts=contexts)


def press_ctrl_c(machine, at_request):
    """Interrupts the tuning as it sends the request with this number, counting from one."""

    def before_a_request(request):
        if len(machine.requests) == at_request:
            raise KeyboardInterrupt

    machine.before_a_request = before_a_request


def answer(result):
    """Returns the settings that the result recommends."""
    return result.recommendation.settings


def timed(result, purpose=None):
    """Returns the settings of the result's trials in order, or only of those with this purpose."""
    return [trial.settings for trial in result.trials if purpose in (None, trial.purpose)]


def finding_codes(result):
    return {finding.code for finding in result.findings}


def requests_of(machine, kind):
    """Returns the requests of this class that the simulated machine has received, in order."""
    return [request for request in machine.requests if isinstance(request, kind)]
