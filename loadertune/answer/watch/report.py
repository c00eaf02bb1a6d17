"""Words the report of `watch`, and decides whether the run kept to `--max-wait`."""

from dataclasses import dataclass

from loadertune.answer.watch import advice
from loadertune.answer.watch.records import Record
from loadertune.answer.watch.summary import LoaderTotal, Rank, Run, ranks_of, trend_of
from loadertune.search.tolerance import LEAST_SHARE
from loadertune.units import counted, format_number, format_seconds, listed

# These are the exit statuses under --max-wait. `check` gives the same numbers the same meanings.
ABOVE_THE_LIMIT = 3
NOT_MEASURED = 4

# With fewer batches than this, single batches would decide the figures for the parts of the run.
_FEWEST_BATCHES_FOR_A_TREND = 20
# A loader that took less than this share of the run gets no lines about how its waiting changed.
_LEAST_SHARE_FOR_DETAILS = 0.01
# The report also gives the share without set-up, if loaders were in use for less than this share of the run.
_MOST_OF_THE_RUN = 0.9
_NO_LOADER = (
    "loadertune: no DataLoader was read, so no waiting was measured. Only torch's DataLoader and its"
    " subclasses are seen, in this Python environment, and not under python -I, -E or -S."
)


@dataclass(frozen=True)
class Line:
    """A paragraph of the report. A command is not wrapped, so that it can be copied."""

    text: str = ""
    indent: int = 0
    style: str = ""  # This is a style of the rich library.
    is_a_command: bool = False


@dataclass(frozen=True)
class Report:
    lines: list[Line]
    status: int  # This is the exit status if the script itself succeeded.


def report_of(run: Run, max_share: float | None, has_failed: bool) -> Report:
    """Returns the report on how long training waited for data, and the exit status that goes with it.

    `max_share` is the value of --max-wait, as a fraction. `has_failed` is True if the script failed or was
    stopped, in which case that limit is not checked.
    """
    ranks = ranks_of(run)
    if not ranks:
        if has_failed:
            return Report([Line("loadertune: the script ended before it read a DataLoader.")], 0)
        lines = [Line(_NO_LOADER, style="yellow")]
        if max_share is None:
            return Report(lines, 0)
        lines.append(Line("So --max-wait could not be checked.", style="bold yellow"))
        return Report(lines, NOT_MEASURED)

    lines = [Line(_headline(ranks, run.seconds), style="bold")]
    if len(ranks) > 1:
        lines.append(Line(_about_ranks(ranks, run.seconds)))
    lines += _without_set_up(ranks[0], run.seconds)
    if has_failed:
        lines.append(Line("The script failed or was stopped, so this covers only the part that ran."))
    for loader in ranks[0].loaders():
        lines.append(Line())
        lines += _about_a_loader(loader, run.seconds)
    lines.append(Line())
    lines += _next_step(ranks, run.seconds, has_failed)

    if max_share is None or has_failed:
        return Report(lines, 0)
    verdict, status = _against_the_limit(ranks, run.seconds, max_share)
    return Report([*lines, Line(), verdict], status)


def _percent(share: float) -> str:
    return f"{format_number(100 * share)}%"


def _headline(ranks: list[Rank], run_seconds: float) -> str:
    """Returns the report's first sentence, on how long the slowest rank (the first) waited for data.

    The waiting is unknown if only background threads fetched batches, and the training thread fetched none.
    """
    slowest = ranks[0]
    if slowest.background_seconds and not any(record.batches for record in slowest.records):
        return f"loadertune: the waiting in this {format_seconds(run_seconds)} run could not be measured."
    share = _percent(slowest.seconds / run_seconds)
    waited = format_seconds(slowest.seconds)
    return f"loadertune: training waited {waited} for data, {share} of the {format_seconds(run_seconds)} run."


def _without_set_up(rank: Rank, run_seconds: float) -> list[Line]:
    """Returns a line with the waiting as a share of the training time alone, if that is another figure.

    The training time lasts from the first batch to the last, as it does in the report of `loadertune run`.
    """
    training_seconds = rank.last_used_at - rank.first_used_at
    if training_seconds >= _MOST_OF_THE_RUN * run_seconds or training_seconds <= 0:
        return []
    if rank.seconds / run_seconds < _LEAST_SHARE_FOR_DETAILS:
        return []
    share = _percent(min(1.0, rank.seconds / training_seconds))
    return [
        Line(f"Without set-up, it is {share} of the {format_seconds(training_seconds)} of training time.")
    ]


def _about_ranks(ranks: list[Rank], run_seconds: float) -> str:
    """Returns a sentence that compares the slowest rank's waiting with the quickest's, which comes last."""
    least = _percent(ranks[-1].seconds / run_seconds)
    if len({rank.number for rank in ranks}) < len(ranks):
        return f"That is the slowest of {len(ranks)} processes. The quickest waited {least}."
    return f"That is rank {ranks[0].number}, the slowest of {len(ranks)}. The quickest waited {least}."


def _about_a_loader(loader: LoaderTotal, run_seconds: float) -> list[Line]:
    """Returns the report's lines on one loader: where it is built, and how long training waited for it.

    The `background_` figures are for batches that another thread read ahead, which does not count as waiting.
    """
    description = loader.with_most_batches.description
    facts = [description.identity.dataset]
    if description.identity.is_shuffled:
        facts.append("shuffled")
    if description.workers:
        facts.append(counted(description.workers, "worker"))
    else:
        facts.append("no workers")
    title = Line(f"{description.identity.place} ({', '.join(facts)})", indent=2, style="bold")

    # A loader that does not shuffle is usually for validation, and may be read many times in one epoch.
    noun = "epoch" if description.identity.is_shuffled else "pass"
    sentences = []
    share = loader.seconds / run_seconds
    if loader.batches or not loader.background_seconds:
        sentences.append(
            f"Waited {format_seconds(loader.seconds)}, {_percent(share)} of the run,"
            f" for {counted(loader.batches, 'batch')} in {counted(loader.epochs, noun)}."
        )
    if loader.batches and share >= _LEAST_SHARE_FOR_DETAILS:
        if description.workers:
            boundary = format_seconds(loader.boundary_seconds)
            sentences.append(f"Of that, {boundary} went to starting and ending each {noun}.")
        sentences += _about_the_change(loader.with_most_batches, noun)
    if loader.background_seconds:
        sentences.append(
            f"A background thread read {counted(loader.background_batches, 'batch')} in"
            f" {format_seconds(loader.background_seconds)}, which is not waiting."
        )
    return [title, *(Line(sentence, indent=4) for sentence in sentences)]


def _about_the_change(record: Record, noun: str) -> list[str]:
    """Returns sentences on how a loader's waiting changed over the run. `noun` is "epoch" or "pass"."""
    sentences = []
    later_batches = record.batches - record.first_epoch_batches
    if record.first_epoch_batches and later_batches:
        first = format_seconds(record.first_epoch_seconds / record.first_epoch_batches)
        later = format_seconds((record.seconds - record.first_epoch_seconds) / later_batches)
        sentences.append(f"The wait for a batch was {first} in the first {noun}, and {later} later.")
    if record.batches >= _FEWEST_BATCHES_FOR_A_TREND:
        first_share, *later_shares = [f"{share:.0%}" for share in trend_of(record)]
        sentences.append(f"It waited {first_share} of the time at first, then {listed(later_shares)}.")
    return sentences


def _most_possible_seconds(ranks: list[Rank]) -> float:
    """Returns an upper bound on the seconds that any rank waited for data.

    It adds the time in which background threads read ahead, since `watch` cannot see whether training waited
    for them.
    """
    return max(rank.seconds + rank.background_seconds for rank in ranks)


def _next_step(ranks: list[Rank], run_seconds: float, has_failed: bool) -> list[Line]:
    """Returns the command that would tune the script, or says that there is nothing to gain."""
    if _most_possible_seconds(ranks) / run_seconds < LEAST_SHARE:
        if has_failed:
            return [Line(f"Until then, loading took under {LEAST_SHARE:.0%} of the time.")]
        text = f"There is nothing to gain: loading takes under {LEAST_SHARE:.0%} of this run."
        return [Line(text, style="bold green")]

    slowest = ranks[0]
    lines = []
    if slowest.seconds / run_seconds < LEAST_SHARE:
        lines.append(Line("`watch` cannot see whether training waits for a background thread."))
    elif any(record.may_use_a_gpu for record in slowest.records):
        text = "The GPU may have been working during these waits, so tuning may save less than this."
        lines.append(Line(text))
    worst = max(slowest.loaders(), key=lambda loader: loader.seconds + loader.background_seconds)
    sentence, command = advice.how_to_tune(ranks, worst)
    return [*lines, Line(sentence), Line(command, indent=2, style="bold", is_a_command=True)]


def _against_the_limit(ranks: list[Rank], run_seconds: float, max_share: float) -> tuple[Line, int]:
    """Returns the verdict on --max-wait, and the exit status that goes with it."""
    share = ranks[0].seconds / run_seconds
    limit = f"--max-wait {100 * max_share:g}%"
    if share > max_share:
        return Line(f"Failed: {share:.1%} is above {limit}.", style="bold red"), ABOVE_THE_LIMIT
    most_possible = _most_possible_seconds(ranks) / run_seconds
    if most_possible > max_share:
        text = (
            f"{limit} could not be checked: with the background thread, training waited between"
            f" {_percent(share)} and {_percent(min(1.0, most_possible))} of the run."
        )
        return Line(text, style="bold yellow"), NOT_MEASURED
    return Line(f"Passed: {share:.1%} is within {limit}.", style="bold green"), 0
