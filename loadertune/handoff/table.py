"""Turns a handoff result into a report, which has a table for each of four questions, and then advice."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace

from loadertune.handoff.model import Contender, Copy, Handoff, Timing, Way
from loadertune.report import terminal, wording
from loadertune.report.blocks import Block, Fit, Group, Paragraph, Row, Table, Title
from loadertune.units import counted, format_bytes, format_number, format_seconds

# Another way is advised only if it sustains this many times a Queue's rate.
_CLEARLY_FASTER = 1.25
# A Queue is enough for the user's rate if this share of what it sustains still exceeds that rate.
_SAFE_SHARE = 0.95
# Timing all the ways takes about as long as this many plain copies of the batch.
_COPIES_IN_A_RUN = 2000
_LEAST_SUGGESTED_BUDGET = 90.0  # This is twice the default, in seconds.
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
# The advice begins with one of these, unless it is to use a Queue.
_HOW: dict[Way, str] = {
    "ring": "Reuse a ring of shared buffers, as loadertune's examples/ring.py does",
    "arrays": "Send NumPy arrays through a bounded Queue",
    "by-value": "Send small tensors by value, as `loadertune tune` prints it, through a bounded Queue",
    "simple": "Use a SimpleQueue",
}


def text_of(handoff: Handoff) -> str:
    """Returns the report as plain text for the terminal."""
    return terminal.render(blocks_of(handoff))


def blocks_of(handoff: Handoff) -> list[Block]:
    """Returns the parts of the report in order: the heading, the tables and the advice."""
    batch = handoff.batch
    size = f"{counted(len(batch.sizes), 'tensor')}, {format_bytes(batch.bytes)} a batch"
    title = Title(f"{batch.name}: {size}, from {counted(handoff.producers, 'producer')}")
    return [
        Group([title, Paragraph(wording.machine_line(handoff.machine))]),
        _sharing_table(handoff),
        _throughput_table(handoff),
        *_placement_tables(handoff),
        _latency_table(handoff),
        _device_table(handoff),
        Paragraph(advice(handoff)),
    ]


def name_of(contender: Contender) -> str:
    """Returns the name that the user sees for one way of sending batches, such as "Queue, 4 threads"."""
    parts = [_NAMES[contender.way]]
    if contender.threads > 1:
        parts.append(f"{contender.threads} threads")
    if contender.placement != "anywhere":
        parts.append(f"cores {contender.placement}")
    if contender.device == "cuda":
        parts.append("CUDA")
    return ", ".join(parts)


def _rounds(handoff: Handoff, contender: Contender) -> list[Timing]:
    """Returns the successful timings of one way of sending batches. It may have been timed twice."""
    own = [timing for timing in handoff.timings if timing.contender == contender]
    return [timing for timing in own if timing.transfers and not timing.not_measured]


def _sustained(handoff: Handoff, contender: Contender) -> float:
    """Returns the mean batches a second that one way of sending kept up, or 0 if it was not measured."""
    rounds = _rounds(handoff, contender)
    if not rounds:
        return 0.0
    return statistics.fmean(timing.sustained for timing in rounds)


def _copy_rate(handoff: Handoff) -> float:
    """Returns how many plain memory copies of the batch take a second, or 0 if that was not measured."""
    if not handoff.copy_seconds:
        return 0.0
    return 1 / max(statistics.median(handoff.copy_seconds), 1e-9)


def _table(caption: str, columns: list[str], rows: list[Row]) -> Table:
    """Returns a compact table, with an untitled first column for the rows' names."""
    return Table(["", *columns], rows, Fit.COMPACT, caption)


def _row(handoff: Handoff, contender: Contender, cells_of: Callable[[list[Timing]], list[str]]) -> Row:
    """Returns the row of one way of sending: what `cells_of` makes of its timings, or why it has none."""
    rounds = _rounds(handoff, contender)
    if not rounds:
        return _unmeasured(name_of(contender), _why_not_measured(handoff, contender))
    return Row(name_of(contender), cells_of(rounds))


def _unmeasured(name: str, reason: str) -> Row:
    """Returns a row that gives the reason for having no figures, in place of its cells."""
    return Row(name, instead=f"not measured: {reason}")


def _why_not_measured(handoff: Handoff, contender: Contender) -> str:
    """Returns why one way of sending has no figures. If no reason was recorded, Ctrl-C came first."""
    for timing in handoff.timings:
        if timing.contender == contender and timing.not_measured:
            return timing.not_measured
    return "interrupted"


def _time(seconds: float) -> str:
    """Formats a duration. One that would round to under 0.1 ms is given in microseconds."""
    if 0 < seconds < 0.0000995:
        return f"{seconds * 1e6:.0f} us"
    return format_seconds(seconds)


def _sharing_table(handoff: Handoff) -> Table:
    """Returns the table that shows that `share_memory_()` only makes the queue's own copy earlier."""
    ways: tuple[Way, ...] = ("queue", "shared-whole", "shared-slices", "ring")
    rows = [_row(handoff, Contender(way), _sharing_cells) for way in ways]
    caption = "1. What share_memory_() changes: bytes copied into shared memory, and when"
    return _table(caption, ["before put()", "in the queue", "made to read"], rows)


def _sharing_cells(rounds: list[Timing]) -> list[str]:
    """Returns what was copied before `put()`, what was copied in the queue, and a batch's whole time."""
    return [
        _copied([timing.before_put for timing in rounds]),
        _copied([timing.in_queue for timing in rounds]),
        _time(statistics.fmean(timing.whole_seconds for timing in rounds)),
    ]


def _copied(copies: list[Copy]) -> str:
    """Returns the size and the mean time of these copies into shared memory, such as "11 MB, 16 ms"."""
    if not copies[0].bytes:
        return "nothing"
    seconds = statistics.fmean(copy.seconds for copy in copies)
    return f"{format_bytes(copies[0].bytes)}, {_time(seconds)}"


def _throughput_table(handoff: Handoff) -> Table:
    """Returns the table of the rate that each way sustains, and of how its backlog grows."""

    def cells_of(rounds: list[Timing]) -> list[str]:
        sustained = statistics.fmean(timing.sustained for timing in rounds)
        return [format_number(sustained), *_backlog_cells(handoff, rounds)]

    rows = [_row(handoff, Contender(way), cells_of) for way in _COMPARED]
    copy_rate = _copy_rate(handoff)
    if copy_rate:
        rows.append(Row("plain memory copy", [format_number(copy_rate), "-", "-", "-"]))
    offered = "flat out"
    if handoff.rate:
        offered = f"offering {handoff.rate:g}"
    caption = f"2. Batches a second, and the backlog with producers {offered}"
    return _table(caption, ["sustains", "delivered", "backlog grows", "memory lasts"], rows)


def _backlog_cells(handoff: Handoff, rounds: list[Timing]) -> list[str]:
    """Returns the batches delivered in a second, the backlog's growth, and how long memory would last.

    The backlog is the batches that were sent and not yet read. `rounds` are the timings of one way of
    sending. `capped` means that too few batches fitted in memory to see it grow.
    """
    backlogs = [timing.backlog for timing in rounds if timing.backlog]
    if not backlogs:
        return ["-", "-", "-"]
    way = rounds[0].contender.way
    delivered = format_number(statistics.fmean(backlog.delivered for backlog in backlogs))
    batches_a_second = statistics.fmean(backlog.growth for backlog in backlogs)
    bytes_a_second = batches_a_second * handoff.batch.held_bytes

    if not bytes_a_second:
        if any(backlog.capped for backlog in backlogs):
            return [delivered, "at the cap", "-"]
        if way in ("bounded", "ring"):
            return [delivered, "bounded", "-"]
        return [delivered, "no", "-"]

    growth = f"{format_bytes(bytes_a_second)}/s"
    if way == "simple":
        # A SimpleQueue has no buffer but its pipe, and put() blocks once that is full.
        return [delivered, growth, "pipe fills"]
    return [delivered, growth, format_seconds(handoff.machine.memory_free / bytes_a_second)]


def _placement_tables(handoff: Handoff) -> list[Table]:
    """Returns a table of how the producers' threads and cores change the rate, if that was timed."""
    threaded = [timing.contender for timing in handoff.timings if timing.contender.threads > 1]
    if not threaded:
        return []
    ways = list(dict.fromkeys(contender.way for contender in threaded))
    threads = threaded[0].threads
    variants = {
        "1 thread, as above": Contender("queue"),
        f"{threads} threads": Contender("queue", threads=threads),
        "off the consumer's core": Contender("queue", placement="apart"),
        "on the consumer's core": Contender("queue", placement="together"),
    }

    rows = []
    for name, variant in variants.items():
        rates = [_sustained(handoff, replace(variant, way=way)) for way in ways]
        if any(rates) or _rounds(handoff, variant):
            rows.append(Row(name, [_rate_cell(rate) for rate in rates]))
        else:
            rows.append(_unmeasured(name, _why_not_measured(handoff, variant)))
    caption = "   Sustained, by the producers' threads and affinity"
    return [_table(caption, [_NAMES[way] for way in ways], rows)]


def _rate_cell(rate: float) -> str:
    """Formats a rate. A rate of 0 was not measured, and is shown as a dash."""
    if not rate:
        return "-"
    return format_number(rate)


def _latency_table(handoff: Handoff) -> Table:
    """Returns the table of how long one batch takes to reach the consumer in each way."""
    rows = [_row(handoff, Contender(way), _latency_cells) for way in _COMPARED]
    if handoff.machine.accelerator == "cuda":
        through_a_queue = _row(handoff, Contender("queue", device="cuda"), _latency_cells)
        through_a_ring = _row(handoff, Contender("ring", device="cuda"), _latency_cells)
        rows.append(replace(through_a_queue, name="CUDA handles, Queue"))
        rows.append(replace(through_a_ring, name="CUDA handles, ring"))
    else:
        rows.append(_unmeasured("CUDA handles", "there is no CUDA device here"))
    caption = "3. Latency from put() until the data is read, one batch in flight"
    return _table(caption, ["median", "p99", "of", "first adds", "backlog adds"], rows)


def _latency_cells(rounds: list[Timing]) -> list[str]:
    """Returns the median and p99 latency, their sample size, and what a first batch and a backlog add.

    `rounds` are the timings of one way of sending batches. The backlog is the batches that wait unread when
    the producers do not wait for the consumer.
    """
    transfers: list[float] = []
    for timing in rounds:
        transfers.extend(timing.transfers)
    transfers.sort()
    p99 = transfers[math.ceil(0.99 * len(transfers)) - 1]
    waits = [timing.backlog.wait_seconds for timing in rounds if timing.backlog]
    backlog_adds = "-"
    if waits:
        backlog_adds = _time(statistics.fmean(waits))
    return [
        _time(statistics.median(transfers)),
        _time(p99),
        str(len(transfers)),
        _time(statistics.fmean(timing.set_up_seconds for timing in rounds)),
        backlog_adds,
    ]


def _device_table(handoff: Handoff) -> Table:
    """Returns the table of how long a batch takes to reach the GPU from each kind of memory."""
    names_by_field = {
        "pageable": "from pageable memory",
        "shared": "from shared memory",
        "pinned": "from pinned memory",
        "pinning": "pinning it",
        "first_pinning": "pinning, the first time",
    }
    why_not = handoff.device_not_measured
    if handoff.interrupted and handoff.machine.accelerator:
        why_not = "interrupted"
    rows = []
    for field, name in names_by_field.items():
        if handoff.device is None:
            rows.append(_unmeasured(name, why_not))
        else:
            seconds = max(getattr(handoff.device, field), 1e-9)
            bytes_a_second = sum(handoff.batch.sizes) / seconds
            rows.append(Row(name, [_time(seconds), format_bytes(bytes_a_second)]))
    return _table("4. The copy to the device", ["a batch", "a second"], rows)


def fastest_way(handoff: Handoff) -> Way | None:
    """Returns the way of sending to advise, or None if none was measured.

    A Queue wins a near tie. file_system sharing is never advised, since it leaks memory on a kill.
    """
    rates = {way: _sustained(handoff, Contender(way)) for way in _COMPARED if way != "file-system"}
    best = max(rates, key=lambda way: rates[way])
    if not rates[best]:
        return None
    if rates[best] < _CLEARLY_FASTER * max(rates["queue"], rates["bounded"]):
        return "queue"
    return best


def advice(handoff: Handoff) -> str:
    """Returns the report's last paragraph: which way to use, and whether it keeps up with the user's rate."""
    way = fastest_way(handoff)
    if way is None:
        return wording.joined("Nothing could be timed, so there is no advice.", _more_time(handoff))
    rate = _sustained(handoff, Contender(way)) or _sustained(handoff, Contender("bounded"))
    queue_rate = _sustained(handoff, Contender("queue"))
    copy_rate = _copy_rate(handoff)

    figures = [f"it sustains {format_number(rate)} batches a second"]
    if way in _HOW and queue_rate:
        figures.append(f"{wording.times(rate / queue_rate)} as many as a Queue")
    if copy_rate:
        figures.append(f"{rate / copy_rate:.0%} of a plain copy's rate")
    how = _HOW.get(way, "Use a Queue with a maxsize")
    all_figures = ", ".join(figures)
    text = f"{how}: {all_figures}."

    if not handoff.rate:
        return text
    if queue_rate * _SAFE_SHARE > handoff.rate:
        return f"{text} For your {handoff.rate:g} a second, a Queue with a maxsize is enough."
    if rate > handoff.rate:
        return f"{text} That is enough for your {handoff.rate:g} a second."
    return f"{text} Nothing here sustains {handoff.rate:g} a second: send fewer bytes, or drop batches."


def _more_time(handoff: Handoff) -> str | None:
    """Returns a sentence that suggests a larger budget, if the budget is why nothing was timed."""
    reasons = [timing.not_measured for timing in handoff.timings if timing.not_measured]
    if handoff.interrupted or not any("budget" in reason for reason in reasons):
        return None
    seconds = _LEAST_SUGGESTED_BUDGET
    copy_rate = _copy_rate(handoff)
    if copy_rate:
        seconds = max(seconds, _COPIES_IN_A_RUN / copy_rate)
    return f"The budget ended first. Try --budget {seconds:.0f}s, or a smaller batch."
