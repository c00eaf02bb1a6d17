"""A handoff result as plain text: four questions, then the advice."""

import math
import statistics
import textwrap
from collections.abc import Callable, Iterator

from loadertune.handoff.model import Contender, Copy, Handoff, Timing, Way
from loadertune.model.units import counted, format_bytes, format_number, format_seconds, printable
from loadertune.report import wording
from loadertune.report.terminal import WIDTH

_CLEARLY = 1.25
_KEEPS_UP = 0.95
_COPIES_IN_A_RUN = 2000  # plain copies of the batch take about as long as all the ways do
_NAMES: dict[Way, str] = {
    "queue": "Queue",
    "bounded": "bounded Queue",
    "simple": "SimpleQueue",
    "arrays": "Queue, pickled arrays",
    "by-value": "Queue, small by value",
    "file-system": "Queue, file_system",
    "ring": "ring of shared buffers",
    "shared-whole": "share_memory_(), whole",
    "shared-slices": "share_memory_(), slices",
}
_COMPARED: tuple[Way, ...] = ("queue", "bounded", "simple", "arrays", "by-value", "file-system", "ring")
_HOW: dict[Way, str] = {
    "ring": "Reuse a ring of shared buffers, as loadertune's examples/ring.py does",
    "arrays": "Send NumPy arrays through a bounded Queue",
    "by-value": "Send small tensors by value, as `loadertune tune` prints it, through a bounded Queue",
    "simple": "Use a SimpleQueue",
}
Row = tuple[str, list[str] | str]  # its cells, or why there are none


def name_of(contender: Contender) -> str:
    parts = [
        _NAMES[contender.way],
        f"{contender.threads} threads" * (contender.threads > 1),
        f"cores {contender.placement}" * (contender.placement != "anywhere"),
        "CUDA" * (contender.device == "cuda"),
    ]
    return ", ".join(filter(None, parts))


def _rounds(handoff: Handoff, contender: Contender) -> list[Timing]:
    return [t for t in handoff.timings if t.contender == contender and not t.not_measured and t.transfers]


def _sustained(handoff: Handoff, contender: Contender) -> float:
    return statistics.fmean([t.sustained for t in _rounds(handoff, contender)] or [0.0])


def fastest_way(handoff: Handoff) -> Way | None:
    """Of those that are safe to advise: file_system leaks on a kill. A bounded Queue wins a near tie."""
    rates = {way: _sustained(handoff, Contender(way)) for way in _COMPARED if way != "file-system"}
    best = max(rates, key=lambda way: rates[way])
    if not rates[best]:
        return None
    return "queue" if rates[best] < _CLEARLY * max(rates["queue"], rates["bounded"]) else best


def text_of(handoff: Handoff) -> str:
    batch = handoff.batch
    offered = f"offering {handoff.rate:g}" if handoff.rate else "flat out"
    size = f"{counted(len(batch.sizes), 'tensor')}, {format_bytes(batch.bytes)} a batch"
    sharing = "1. What share_memory_() changes: bytes copied into shared memory, and when"
    rates = f"2. Batches a second, and the backlog with producers {offered}"
    latency = "3. Latency from put() until the data is read, one batch in flight"
    title = _wrapped(f"{batch.name}: {size}, from {counted(handoff.producers, 'producer')}")
    blocks = [
        f"{title}\n{_wrapped(wording.machine_line(handoff.machine))}",
        _table(sharing, ["before put()", "in the queue", "made to read"], _sharing(handoff)),
        _table(rates, ["sustains", "delivered", "backlog grows", "memory lasts"], _throughput(handoff)),
        *_placement(handoff),
        _table(latency, ["median", "p99", "of", "first adds", "backlog adds"], _latency(handoff)),
        _table("4. The copy to the device", ["a batch", "a second"], _device(handoff)),
        _wrapped(advice(handoff)),
    ]
    return "\n\n".join(blocks) + "\n"


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH)


def _table(title: str, header: list[str], rows: Iterator[Row]) -> str:
    listed = [("", header), *rows]
    first = max(len(name) for name, _ in listed)
    filled = [cells for _, cells in listed if isinstance(cells, list)]
    widths = [max(map(len, column)) for column in zip(*filled, strict=True)]
    lines = [title]
    for name, cells in listed[len(filled) == 1 :]:
        start = f"  {name:<{first}}  "
        if isinstance(cells, str):
            reason = f"not measured: {printable(cells)}"
            margin = " " * len(start)
            lines.append(textwrap.fill(reason, WIDTH, initial_indent=start, subsequent_indent=margin))
        else:
            lines.append(start + "  ".join(cell.rjust(n) for cell, n in zip(cells, widths, strict=True)))
    return "\n".join(lines)


def _row(handoff: Handoff, contender: Contender, cells: Callable[[list[Timing]], list[str]]) -> Row:
    rounds = _rounds(handoff, contender)
    reasons = (t.not_measured for t in handoff.timings if t.contender == contender and t.not_measured)
    return name_of(contender), cells(rounds) if rounds else next(reasons, "interrupted")


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if 0 < seconds < 0.0000995 else format_seconds(seconds)


def _copied(copies: list[Copy]) -> str:
    seconds = statistics.fmean(copy.seconds for copy in copies)
    return f"{format_bytes(copies[0].bytes)}, {_time(seconds)}" if copies[0].bytes else "nothing"


def _sharing(handoff: Handoff) -> Iterator[Row]:
    def cells(rounds: list[Timing]) -> list[str]:
        whole = _time(statistics.fmean(t.whole_seconds for t in rounds))
        return [_copied([t.before_put for t in rounds]), _copied([t.in_queue for t in rounds]), whole]

    for way in ("queue", "shared-whole", "shared-slices", "ring"):
        yield _row(handoff, Contender(way), cells)


def _copy_rate(handoff: Handoff) -> float:
    return 1 / max(statistics.median(handoff.copy_seconds), 1e-9) if handoff.copy_seconds else 0.0


def _throughput(handoff: Handoff) -> Iterator[Row]:
    def cells(rounds: list[Timing]) -> list[str]:
        sustained, way = format_number(statistics.fmean(t.sustained for t in rounds)), rounds[0].contender.way
        backlogs = [t.backlog for t in rounds if t.backlog]
        if not backlogs:
            return [sustained, "-", "-", "-"]
        delivered = format_number(statistics.fmean(backlog.delivered for backlog in backlogs))
        growth = statistics.fmean(backlog.growth for backlog in backlogs) * handoff.batch.held_bytes
        if not growth and any(backlog.capped for backlog in backlogs):
            return [sustained, delivered, "at the cap", "-"]
        if not growth:
            return [sustained, delivered, "bounded" if way in ("bounded", "ring") else "no", "-"]
        # A SimpleQueue has no buffer but its pipe, and put() blocks once that is full.
        lasts = "pipe fills" if way == "simple" else format_seconds(handoff.machine.memory_free / growth)
        return [sustained, delivered, f"{format_bytes(growth)}/s", lasts]

    for way in _COMPARED:
        yield _row(handoff, Contender(way), cells)
    if rate := _copy_rate(handoff):
        yield "plain memory copy", [format_number(rate), "-", "-", "-"]


def _placement(handoff: Handoff) -> Iterator[str]:
    varied = [t.contender for t in handoff.timings if t.contender.threads > 1]
    ways = list(dict.fromkeys(contender.way for contender in varied))
    if not varied:
        return
    variants = {
        "1 thread, as above": Contender("queue"),
        f"{varied[0].threads} threads": Contender("queue", threads=varied[0].threads),
        "off the consumer's core": Contender("queue", placement="apart"),
        "on the consumer's core": Contender("queue", placement="together"),
    }

    def rows() -> Iterator[Row]:
        for name, variant in variants.items():
            rates = [_sustained(handoff, Contender(way, variant.threads, variant.placement)) for way in ways]
            cells = [format_number(rate) if rate else "-" for rate in rates]
            why_not = _row(handoff, variant, lambda _: [])[1]
            yield name, cells if any(rates) or not why_not else why_not

    title = "   Sustained, by the producers' threads and affinity"
    yield _table(title, [_NAMES[way] for way in ways], rows())


def _latency(handoff: Handoff) -> Iterator[Row]:
    def cells(rounds: list[Timing]) -> list[str]:
        transfers = sorted(seconds for t in rounds for seconds in t.transfers)
        waits = [t.backlog.wait_seconds for t in rounds if t.backlog]
        return [
            _time(statistics.median(transfers)),
            _time(transfers[math.ceil(0.99 * len(transfers)) - 1]),
            str(len(transfers)),
            _time(statistics.fmean(t.set_up_seconds for t in rounds)),
            _time(statistics.fmean(waits)) if waits else "-",
        ]

    for way in _COMPARED:
        yield _row(handoff, Contender(way), cells)
    if handoff.machine.accelerator == "cuda":
        yield "CUDA handles, Queue", _row(handoff, Contender("queue", device="cuda"), cells)[1]
        yield "CUDA handles, ring", _row(handoff, Contender("ring", device="cuda"), cells)[1]
    else:
        yield "CUDA handles", "there is no CUDA device here"


def _device(handoff: Handoff) -> Iterator[Row]:
    names = {
        "pageable": "from pageable memory",
        "shared": "from shared memory",
        "pinned": "from pinned memory",
        "pinning": "pinning it",
        "first_pinning": "pinning, the first time",
    }
    for field, name in names.items():
        if handoff.device is None:
            was_cut_off = handoff.interrupted and handoff.machine.accelerator
            yield name, "interrupted" if was_cut_off else handoff.device_not_measured
        else:
            seconds = max(getattr(handoff.device, field), 1e-9)
            yield name, [_time(seconds), format_bytes(sum(handoff.batch.sizes) / seconds)]


def advice(handoff: Handoff) -> str:
    way = fastest_way(handoff)
    if way is None:
        return f"Nothing could be timed, so there is no advice.{_more_time(handoff)}"
    rate, plain = (_sustained(handoff, Contender(some)) for some in (way, _COMPARED[0]))
    limit = _copy_rate(handoff)
    rate = rate or _sustained(handoff, Contender("bounded"))
    figures = [f"it sustains {format_number(rate)} batches a second"]
    if way in _HOW and plain:
        figures.append(f"{wording.times(rate / plain)} as many as a Queue")
    if limit:
        figures.append(f"{rate / limit:.0%} of a plain copy's rate")
    text = f"{_HOW.get(way, 'Use a Queue with a maxsize')}: {', '.join(figures)}."
    if not handoff.rate:
        return text
    if plain * _KEEPS_UP > handoff.rate:
        return f"{text} For your {handoff.rate:g} a second, a Queue with a maxsize is enough."
    if rate > handoff.rate:
        return f"{text} That is enough for your {handoff.rate:g} a second."
    return f"{text} Nothing here sustains {handoff.rate:g} a second: send fewer bytes, or drop batches."


def _more_time(handoff: Handoff) -> str:
    if handoff.interrupted or not any("budget" in (timing.not_measured or "") for timing in handoff.timings):
        return ""
    seconds = max(90, _COPIES_IN_A_RUN / (_copy_rate(handoff) or math.inf))
    return f" The budget ended first. Try --budget {seconds:.0f}s, or a smaller batch."
