"""Rules out forked workers that would share a file's position or a socket."""

from collections.abc import Iterator

from loadertune.checks.base import Check
from loadertune.protocol.probing import Probe
from loadertune.protocol.reading import Evidence
from loadertune.results import Ban, Finding, FindingKind, Section, Settings, Workload
from loadertune.units import quoted

_SEVERAL_FORKED = Ban(min_workers=2, contexts=("fork",))


class SharedHandle(Check):
    """Detects a file or a socket that was opened before workers were forked, and that they all use."""

    kind = FindingKind(
        code="shared-handle",
        section=Section.DATA,
        meaning=(
            "Forked workers read from a file or a socket that was opened before they started. They share its"
            " position, so they can get each other's data."
        ),
        rules_out="2 or more forked workers. For a socket, even one forked worker is ruled out",
        fix="Open the file or the connection in each process.",
        level="problem",
        may_be_allowed=True,
        is_about_data=True,
    )
    spoils_the_reading = True
    effect = "share a file or a connection, and can read each other's records"

    def wants_probe(self, settings: Settings, evidence: Evidence, workload: Workload) -> bool:
        """Returns True for several workers, since a single worker cannot disturb another's file position."""
        return settings.num_workers > 1

    def make_probe(self) -> Probe:
        from loadertune.checks.shared_handle.probe import HandleProbe

        return HandleProbe()

    def judge_measurement(
        self, measurement: list[str], settings: Settings, workload: Workload
    ) -> Iterator[Finding]:
        """Yields a finding if workers moved the position of an inherited file, even if no sample was wrong.

        The measurement names the attributes that hold those files.
        """
        if measurement:
            message = (
                f"Forked workers share one position in {quoted(measurement)}, which was opened before they "
                "started, so they can read each other's records. Open it in each process."
            )
            yield self.problem(message, _SEVERAL_FORKED)

    def judge_hazard(self, hazard: list[str]) -> Iterator[Finding]:
        """Yields a finding that rules out forked workers, since samples need a socket that is already open.

        `hazard` has the attribute that holds each such socket, or "" where no attribute was found.
        """
        holders = [holder for holder in hazard if holder]
        socket = f"the socket in {quoted(holders)}" if holders else "a socket"
        message = (
            f"Forked workers would share {socket}, which is open before they start, so they would hang or"
            " take each other's replies. Connect in each process, on first use."
        )
        # Even one worker is ruled out, since the next epoch's worker would find the connection in whatever
        # state the previous worker left it.
        yield self.problem(message, Ban(contexts=("fork",)))

    def judge_open_files(self, paths: list[str]) -> Iterator[Finding]:
        """Yields a finding that rules out several forked workers, if the dataset holds an open file."""
        if paths:
            message = (
                f"`{paths[0]}` is open, so forked workers would share one position in it."
                " Open it in each process."
            )
            yield self.problem(message, _SEVERAL_FORKED)
