"""The `watch` command."""

import contextlib
import re
from typing import TYPE_CHECKING, Annotated

from loadertune.cli import flags
from loadertune.debug import log_to_stderr
from loadertune.errors import LoadertuneError
from loadertune.report import terminal

if TYPE_CHECKING:
    from loadertune.answer.watch.report import Line

_PERCENTAGE = re.compile(r"(\d+\.?\d*|\.\d+) ?%")
_MISPLACED_LIMIT = re.compile(r" --max-wait[ =][\d.]+%")

Words = Annotated[
    list[str], flags.argument("SCRIPT [ARGS]", "What you would give to python, or a torchrun command.")
]
MaxWait = Annotated[
    str | None,
    flags.option("--max-wait", "Exit with 3 above this share of the run, such as 10%.", "Limits", "PERCENT"),
]


def watch(words: Words, max_wait: MaxWait = None, debug: flags.Debug = False) -> None:
    """Train as usual, and report how long training waited for each loader.

    Put loadertune's options before the script.
    """
    from loadertune.answer.watch import child, command, ranks, report

    if debug:
        log_to_stderr()
    _check_the_options(words, max_wait)
    max_share = None if max_wait is None else parse_share(max_wait)

    script_status, own_run = command.train(words)
    run = ranks.gather(own_run)
    if run is None:  # Under torchrun, the last rank to end reports for all.
        child.exit_like(script_status)
    outcome = report.report_of(run, max_share, has_failed=script_status != 0)
    with contextlib.suppress(OSError):  # A closed pipe or terminal must not change the exit status.
        _print(outcome.lines)
    child.exit_like(script_status or outcome.status)


def parse_share(text: str) -> float:
    """Returns 0.1 for "10%". A bare number is refused, since 0.5 could mean a half or half a percent."""
    match = _PERCENTAGE.fullmatch(text.strip())
    if match is None or float(match[1]) > 100:
        raise LoadertuneError(f"--max-wait needs a share from 0% to 100%, such as 10%, not {text!r}.")
    return float(match[1]) / 100


def _check_the_options(words: list[str], max_wait: str | None) -> None:
    """Refuses an unknown long option before the script's name, and our own --max-wait after that name."""
    first = words[0]
    if first.startswith("--") and first != "--check-hash-based-pycs":
        raise LoadertuneError(
            f"`watch` has no option {first}. Its own are --max-wait and --debug, and the script's go after"
            " the script's name."
        )
    # A script that ignores unknown flags would pass CI, and the limit would never be checked.
    if max_wait is None and _MISPLACED_LIMIT.search(" ".join(words)):
        raise LoadertuneError(
            "Put --max-wait before the script, as in: loadertune watch --max-wait 10% train.py"
        )


def _print(lines: "list[Line]") -> None:
    console = terminal.stderr_console()
    console.print()
    for line in lines:
        if line.is_a_command:
            margin = " " * line.indent
            console.print(terminal.plain(margin + line.text, line.style), soft_wrap=True)
        else:
            terminal.say(console, line.text, line.style, line.indent)
