"""How many cores other programs are using."""

from helpers import linux_only

from loadertune.machine import resources

pytestmark = linux_only


def test_other_programs_are_seen_and_our_own_children_are_not(monkeypatch):
    times = iter([[5.0, 5.0], [5.0, 5.0], [5.0, 5.0], [5.0, 5.0]])
    own = iter([0.0, 0.0, 0.0, 100.0])
    monkeypatch.setattr(resources, "_idle_seconds", lambda cores: next(times))
    monkeypatch.setattr(resources.processes, "cpu_seconds_of", lambda pids: next(own))
    # Both cores are busy all the time. First that is others' work, and then our own.
    assert resources.busy_cpus(2) == 2
    assert resources.busy_cpus(2) == 0
