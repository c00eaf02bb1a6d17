"""Makes results for property tests. Each seed draws a job and its options, and tunes it on the simulator."""

import random
from dataclasses import replace

from simulated import SMALL_BATCH, press_ctrl_c
from simulated_machine import SimulatedLoader, SimulatedMachine
from simulation import Load

from loadertune.options import parse_options
from loadertune.results import CONTEXTS, PICKLING, Ban, BatchShape, Finding, Settings

FAULTS = [
    Finding("duplicated-samples", "Every worker yields all samples.", "problem", bans=(Ban(min_workers=2),)),
    Finding("changing-state", "Reading moves a counter.", "problem", bans=(Ban(),)),
    Finding("dataset-changes", "The script sets `size`.", "note", bans=(Ban(persistent=True),)),
    Finding("fork-after-read", "A read opens a file.", "note", bans=(Ban(contexts=("fork",)),)),
    Finding("not-picklable", "A lambda cannot go to spawn workers.", "note", bans=(Ban(contexts=PICKLING),)),
]
OPTIONS = [
    {"max_workers": 2},
    {"budget": "4s"},
    {"remedies": False},
    {"contexts": "spawn"},
    {"max_memory": "9GB"},
    {"budget": "40s"},
]
SPEED_UPS = ("reused-buffers", "kept-memory")
SHARES_LEFT = [1.0, 0.95, 0.9, 0.85, 0.6]  # A speed-up leaves one of these shares of a batch's CPU time.


def generated(seed):
    """Return the result of tuning a random dataset or script, with random options, on a simulated machine."""
    draw = random.Random(seed)
    cores = draw.choice([2, 4, 8])
    is_a_script = draw.random() < 0.6
    if is_a_script:
        count = draw.choice([1, 2])
        step = draw.choice([0.002, 0.02, 0.2])
    else:
        count = 1
        step = draw.choice([0.0, 0.0, 0.02])
    loaders = [_loader(draw, cores, step) for _ in range(count)]
    contexts = draw.choice([CONTEXTS, CONTEXTS, ("spawn", "forkserver")])
    busy_cpus = draw.choice([0.0, 0.0, 0.9 * cores])
    machine = SimulatedMachine(*loaders, contexts=contexts, busy_cpus=busy_cpus)
    if draw.random() < 0.15:
        press_ctrl_c(machine, at_request=draw.randrange(4, 25))

    written = {}
    if draw.random() < 0.4:
        written = draw.choice(OPTIONS)
    parsed = parse_options("simulated:load", **written)
    options = {name: getattr(parsed, name) for name in (*written, "given")}
    if not is_a_script:
        return machine.tune(**options)
    line_numbers = draw.choice([[1, 1], [1, 2]])
    real_steps = draw.choice([0, 100_000, 100_000])
    return machine.run(lines=line_numbers[:count], real_steps=real_steps, **options)


def with_variations(result):
    """Yield the result, and copies that are interrupted, unverified, or have one more note."""
    yield result
    yield replace(result, interrupted=True)
    doubt = Finding("unverified", "Data unverified: the stream was too long to count.")
    if result.recommendation.settings.num_workers > 0:
        yield replace(result, data_check="unverified", findings=(*result.findings, doubt))
    remark = Finding("dropped-tail", "Each worker drops its own short batch.")
    yield replace(result, findings=(*result.findings, remark))


def _loader(draw, cores, step):
    """Return a simulated loader with random costs and settings. Half of them have a fault."""
    load = Load(
        cpu=draw.choice([0.0002, 0.004, 0.05, 0.3]),
        read=draw.choice([0.0, 0.0, 0.03]),
        receive=draw.choice([0.0004, 0.004]),
        batches=draw.choice([12, 60]),
        step=step,
        imports=draw.choice([1.7, 1.7, 15.0]),
    )
    own_settings = draw.choice([Settings(), Settings(), Settings(4, "fork"), Settings(2, "fork", True)])
    batch = draw.choice([SMALL_BATCH, BatchShape(80 << 20, 80 << 20, 1)])
    seed = draw.randrange(1000)
    noise = draw.choice([0.02, 0.1])
    loader = SimulatedLoader(load, cores, seed, noise, own_settings=own_settings, batch=batch)
    loader.remedy_effects = {name: {"cpu": load.cpu * draw.choice(SHARES_LEFT)} for name in SPEED_UPS}
    if draw.random() < 0.5:
        loader.findings = (draw.choice(FAULTS),)
    return loader
