"""Shows progress during a tuning: a live display in a terminal, and plain lines anywhere else."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from loadertune import debug
from loadertune.report.terminal import plain, say
from loadertune.results import Estimate, Trial
from loadertune.units import format_seconds

_RECENT_TRIALS_SHOWN = 5
_BAR_WIDTH = 20
_SPINNER = "-\\|/"
_REFRESHES_PER_SECOND = 4  # This is low, because drawing competes with the trials for CPU.


class Progress:
    """Shows what the tuning is doing, its latest trials and its time budget. Use it in a `with` block."""

    def __init__(
        self, console: Console | None, verbose: bool = False, has_a_best_so_far: bool = True
    ) -> None:
        """Prepare the display. If `console` is None, nothing is shown.

        `verbose` also shows the output of the user's code. `has_a_best_so_far` is True if Ctrl-C would keep
        an answer.
        """
        self._console = console
        self.echo = self._show_output if verbose else None
        self._has_a_best_so_far = has_a_best_so_far
        self._doing = ""
        self._began = time.monotonic()
        self._budget: float | None = None
        self._why_it_goes_on = ""
        self._recent: list[str] = []
        self._live = None
        # A live display would be torn by the lines that --verbose and --debug print.
        has_the_screen = not verbose and not debug.is_enabled()
        if console and has_the_screen and console.is_terminal and not console.is_dumb_terminal:
            self._live = Live(
                console=console,
                get_renderable=self._draw,
                refresh_per_second=_REFRESHES_PER_SECOND,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def __enter__(self) -> "Progress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def doing(self, what: str, is_trial: bool = False) -> None:
        """Show `what` as the current activity.

        Without a live display it is printed as a line, unless it is a trial (one timing of some settings),
        which gets its line when it ends.
        """
        if what != self._doing and not is_trial:
            self._print_unless_live(what)
        self._doing = what

    def warn(self, text: str) -> None:
        """Print a warning, which stays on the screen after the live display is gone."""
        if self._console:
            say(self._console, text, "yellow")

    def budget_began(self, seconds: float) -> None:
        """Show a bar that fills in this many seconds, as the tuning's time budget begins to be used.

        The elapsed time on the display starts again from 0.
        """
        self._began = time.monotonic()
        self._budget = seconds
        self._why_it_goes_on = ""

    def budget_extended(self, seconds: float, why: str) -> None:
        """Tell the user that the time budget has grown to this many seconds, and why."""
        self._budget = seconds
        line = f"Extending the budget to {seconds:.0f} s, to {why}."
        if not self._why_it_goes_on or self._live:
            line += " It goes on for as long as an answer needs, up to 10 minutes."
        if self._has_a_best_so_far:
            line += " Ctrl-C keeps the best so far."
        self._why_it_goes_on = line
        self._print_unless_live(line)

    def measured(self, trial: Trial, estimate: Estimate | None) -> None:
        """Show a line for a finished trial, with its settings and its projected run time or failure.

        A trial is one timing of some settings. It is "pruned" if it was stopped early, and "real" if it ran
        in a script's own training loop.
        """
        outcome = ""
        if estimate:
            outcome = format_seconds(estimate.projected_seconds)
        elif trial.failure:
            outcome = trial.failure.code
        if trial.pruned:
            outcome += " (pruned)"
        kind = "real" if trial.real_steps else trial.purpose
        self._remember(f"{kind:>8}  {trial.settings}: {outcome}")

    def _remember(self, line: str) -> None:
        """Add a trial's line to the few that the live display keeps, or print it if there is none."""
        self._recent = [*self._recent, line][-_RECENT_TRIALS_SHOWN:]
        self._print_unless_live(line)

    def _show_output(self, text: str) -> None:
        """Print output of the user's code for --verbose. A carriage return starts a new line."""
        if self._console:
            lines = text.replace("\r\n", "\n").replace("\r", "\n").expandtabs()
            self._console.print(plain(lines), end="", soft_wrap=True)

    def _print_unless_live(self, text: str) -> None:
        """Print a line of progress, unless the live display is showing the progress."""
        if self._console and not self._live:
            self._console.print(plain(text), soft_wrap=True)

    def _draw(self) -> Group:
        """Return the live display: the latest trials, why the budget was extended, and the status line."""
        lines: list[RenderableType] = [_on_one_line(plain(line, "dim")) for line in self._recent]
        if self._why_it_goes_on:
            lines.append(plain(self._why_it_goes_on, "yellow"))
        return Group(*lines, self._status())

    def _status(self) -> RenderableType:
        """Return the status line: a bar (a spinner until the budget begins), the clock and the activity."""
        seconds = time.monotonic() - self._began
        frame = int(seconds * _REFRESHES_PER_SECOND) % len(_SPINNER)
        sign: RenderableType = _SPINNER[frame]
        clock = f"{seconds:.0f} s"
        if self._budget:
            sign = ProgressBar(total=self._budget, completed=seconds, width=_BAR_WIDTH)
            if seconds <= self._budget:  # A measurement may take longer than was predicted.
                clock += f" of {self._budget:.0f}"
        status = Table.grid(padding=(0, 1), expand=True)
        status.add_column(no_wrap=True)
        status.add_column(ratio=1)
        words = Text.assemble((clock, "bold"), "  ", plain(self._doing))
        status.add_row(sign, _on_one_line(words))
        return status


def _on_one_line(text: Text) -> Text:
    """Make the text end in an ellipsis where it would otherwise wrap, and return it."""
    text.no_wrap = True
    text.overflow = "ellipsis"
    return text
