"""Results for property tests. Each seed draws a job and its options, and tunes them on the simulator."""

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
    draw = random.Random(seed)
    cores = draw.choice([2, 4, 8])
    is_a_script = draw.random() < 0.6
    count = draw.choice([1, 2]) if is_a_script else 1
    step = draw.choice([0.002, 0.02, 0.2] if is_a_script else [0.0, 0.0, 0.02])
    loaders = [_loader(draw, cores, step) for _ in range(count)]
    contexts = draw.choice([CONTEXTS, CONTEXTS, ("spawn", "forkserver")])
    machine = SimulatedMachine(*loaders, contexts=contexts, busy_cpus=draw.choice([0.0, 0.0, 0.9 * cores]))
    if draw.random() < 0.15:
        press_ctrl_c(machine, at_request=draw.randrange(4, 25))

    written = draw.choice(OPTIONS) if draw.random() < 0.4 else {}
    parsed = parse_options("simulated:load", **written)
    options = {name: getattr(parsed, name) for name in (*written, "given")}
    if not is_a_script:
        return machine.tune(**options)
    lines = draw.choice([[1, 1], [1, 2]])[:count]
    return machine.run(lines=lines, real_steps=draw.choice([0, 100_000, 100_000]), **options)


def with_variations(result):
    """Yields the result, and what it would be after events that the simulator does not draw."""
    yield result
    yield replace(result, interrupted=True)
    doubt = Finding("unverified", "Data unverified: the stream was too long to count.")
    if result.recommendation.settings.num_workers > 0:
        yield replace(result, data_check="unverified", findings=(*result.findings, doubt))
    remark = Finding("dropped-tail", "Each worker drops its own short batch.")
    yield replace(result, findings=(*result.findings, remark))


def _loader(draw, cores, step):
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
    loader = SimulatedLoader(
        load, cores, draw.randrange(1000), draw.choice([0.02, 0.1]), own_settings=own_settings, batch=batch
    )
    loader.remedy_effects = {name: {"cpu": load.cpu * draw.choice(SHARES_LEFT)} for name in SPEED_UPS}
    if draw.random() < 0.5:
        loader.findings = (draw.choice(FAULTS),)
    return loader
