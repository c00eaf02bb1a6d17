"""Which CPUs the all-cores remedy gives back, on a made-up server with hyper-threading."""

import ctypes
import os
from types import SimpleNamespace

from helpers import linux_only

from loadertune.remedies.code import printed_code


@linux_only
def test_a_parent_bound_to_both_threads_of_a_core_hands_on_every_core(monkeypatch):
    places = [(0, 64), (1, 65)]

    def fill(place, numbers):
        numbers[:] = places[place]

    openmp = SimpleNamespace(
        omp_get_num_places=lambda: len(places),
        omp_get_place_num_procs=lambda place: len(places[place]),
        omp_get_place_proc_ids=fill,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: openmp)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(places[0]))
    monkeypatch.setattr(os, "environ", {})
    code = printed_code("loadertune.remedies.all_cores")
    pasted = {}
    exec("\n".join([*code.imports, code.top_level]), pasted)
    assert pasted["cpus_of_the_job"]() == [0, 1, 64, 65]
