"""Tests how a stream that is too long to count splits itself between workers.

Short-lived processes pretend to be a few of very many workers, so that each share is small enough to read.

1. small_shares.py finds the largest worker count at which the first few workers get a handful of samples.
2. order.py shows that those shares are distinct, and that they come from one order.
3. totals.py shows that no rows are lost or added: by a second split, by rounding, by a limit, or by a
   tally that each worker keeps for itself.
"""

import logging
from dataclasses import replace

from loadertune.checks.stream_split.probe import totals
from loadertune.checks.stream_split.probe.order import OrderTest
from loadertune.checks.stream_split.probe.posing import FakeWorkerRunner, OutOfTime
from loadertune.checks.stream_split.probe.small_shares import SmallShares
from loadertune.protocol.messages import ReadShares, SendHeartbeat
from loadertune.protocol.split import Split
from loadertune.trial import internals
from loadertune.trial.reading.quick_starts import quickest_like

logger = logging.getLogger(__name__)

_LOSES_ROWS = (
    "twice as many workers got only a part of one worker's rows. Split the stream only once, and apply any"
    " limit before the split"
)


def survey(loader: internals.Loader, request: ReadShares, heartbeat: SendHeartbeat) -> Split:
    """Tests how the loader's IterableDataset splits itself between workers, and returns any fault or doubt.

    Short-lived processes pretend to be a few of very many workers, so that each gets few enough rows to read.
    """
    with quickest_like(request.context, loader, __name__) as context:
        return _survey(loader, replace(request, context=context), heartbeat)


def _survey(loader: internals.Loader, request: ReadShares, heartbeat: SendHeartbeat) -> Split:
    """Tests an endless stream for a limit on each worker, or a finite stream for a correct split.

    If time runs out, the result is a doubt.
    """
    small = SmallShares(FakeWorkerRunner(loader, request, heartbeat), request.sample_seconds)
    try:
        if request.is_endless:
            # Workers may draw from an endless stream as they like, unless something cuts it short.
            small.take_any()
            return Split(limit=totals.limit_of(small, is_endless=True))
        return _survey_a_finite_stream(small)
    except OutOfTime:
        return Split(doubt="there was no time to finish the test of how the stream is split")


def _survey_a_finite_stream(small: SmallShares) -> Split:
    """Tests that the workers' parts of a stream are distinct, come from one order, and add up to an epoch."""
    small.find()
    if small.is_one_file:
        return Split()  # One worker gets everything, which cannot go wrong.
    if len(small.shares) < 2:
        return Split(doubt="no two workers gave samples in time, so their shares could not be compared")
    logger.debug("The split is tested on the first few of %d workers.", small.count)

    split = OrderTest(small).run()
    if split.has_own_orders or split.overlaps:
        return split
    losses = totals.second_split_of(small)
    own_tally = totals.own_tally_of(small)
    if own_tally is not None:
        return replace(losses, own_tally=own_tally)  # Skipped rows would be taken for a rounded share.
    limit = totals.limit_of(small, is_endless=False)
    doubt = losses.doubt or split.doubt
    has_a_fault = bool(doubt or losses.split_twice_at or limit)
    if not has_a_fault and totals.loses_rows_when_doubled(small):
        return Split(doubt=_LOSES_ROWS)
    return replace(losses, doubt=doubt, limit=limit, rounded_units=totals.rounded_units_of(small))
