"""What is shown while tuning: one live line in a terminal, plain lines elsewhere."""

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

_RECENT = 5
_BAR_WIDTH = 20


class Progress:
    def __init__(
        self, console: Console | None, verbose: bool = False, has_a_best_so_far: bool = True
    ) -> None:
        """Without a console, it shows nothing."""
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
            # A slow refresh, since drawing competes with the trials for CPU.
            self._live = Live(
                console=console,
                get_renderable=self._draw,
                refresh_per_second=4,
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
        if what != self._doing and not is_trial:  # a trial gets its line when it has been measured
            self._line(what)
        self._doing = what

    def warn(self, text: str) -> None:
        """Unlike the lines about progress, this stays on the screen."""
        if self._console:
            say(self._console, text, "yellow")

    def budget_began(self, seconds: float) -> None:
        self._began, self._budget = time.monotonic(), seconds
        self._why_it_goes_on = ""

    def budget_extended(self, seconds: float, why: str) -> None:
        self._budget = seconds
        line = f"Extending the budget to {seconds:.0f} s, to {why}."
        if not self._why_it_goes_on or self._live:
            line += " It goes on for as long as an answer needs, up to 10 minutes."
        if self._has_a_best_so_far:
            line += " Ctrl-C keeps the best so far."
        self._why_it_goes_on = line
        self._line(line)

    def measured(self, trial: Trial, estimate: Estimate | None) -> None:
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
        self._recent = [*self._recent, line][-_RECENT:]
        self._line(line)

    def _show_output(self, text: str) -> None:
        if self._console:
            lines = text.replace("\r\n", "\n").replace("\r", "\n").expandtabs()
            self._console.print(plain(lines), end="", soft_wrap=True)

    def _line(self, text: str) -> None:
        if self._console and not self._live:
            self._console.print(plain(text), soft_wrap=True)

    def _draw(self) -> Group:
        lines: list[RenderableType] = [_on_one_line(plain(line, "dim")) for line in self._recent]
        if self._why_it_goes_on:
            lines.append(plain(self._why_it_goes_on, "yellow"))
        return Group(*lines, self._status())

    def _status(self) -> RenderableType:
        """Returns the last line. It has a bar once the budget has begun, and a spinner until then."""
        seconds = time.monotonic() - self._began
        sign: RenderableType = "-\\|/"[int(seconds * 4) % 4]
        clock = f"{seconds:.0f} s"
        if self._budget:
            sign = ProgressBar(total=self._budget, completed=seconds, width=_BAR_WIDTH)
            if seconds <= self._budget:  # A measurement may take longer than was predicted.
                clock += f" of {self._budget:.0f}"
        status = Table.grid(padding=(0, 1), expand=True)
        status.add_column(no_wrap=True)
        status.add_column(ratio=1)
        status.add_row(sign, _on_one_line(Text.assemble((clock, "bold"), "  ", plain(self._doing))))
        return status


def _on_one_line(text: Text) -> Text:
    text.no_wrap = True
    text.overflow = "ellipsis"
    return text
