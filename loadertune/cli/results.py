"""The commands `show` and `compare`, which read saved results and measure nothing."""

from pathlib import Path
from typing import Annotated

from loadertune.answer.names import file_name_for
from loadertune.cli import flags, printing, saved
from loadertune.errors import LoadertuneError
from loadertune.handoff.model import HANDOFF_SCHEMA, Handoff
from loadertune.handoff.table import text_of
from loadertune.report import comparison, files, layout, page, screen, terminal
from loadertune.report.markdown import render as as_markdown
from loadertune.results import Result
from loadertune.results.checkup import CHECK_SCHEMA, CheckResult


def show(
    name: Annotated[
        str | None,
        flags.argument(
            "SCRIPT | TARGET | RESULT.json",
            "What you have tuned, or a file that --output saved. The default is this folder's latest tuning.",
        ),
    ] = None,
    html: flags.Html = None,
    details: flags.Details = False,
) -> None:
    """Print a saved result again, or draw it."""
    if name is not None and saved.is_a_result_file(name):
        result_file = Path(name)
        file_for_next_steps: str | None = str(result_file)
        arguments: tuple[str, ...] = ()
    else:
        tuning = saved.for_show(name)
        result_file = tuning.path
        file_for_next_steps = saved.file_for_next_steps(tuning)
        arguments = tuning.command.arguments
    flags.check_outputs({"--html": html}, result_file)

    document = files.read_json(result_file)
    command = files.other_command_of(document)
    if command and html:
        raise LoadertuneError(
            f"--html draws tunings, and {result_file} is from `loadertune {command}`. Drop it."
        )
    if command == "handoff":
        handoff = files.decoded(Handoff, HANDOFF_SCHEMA, document, result_file)
        printing.print_text(text_of(handoff))
        return
    if command == "check":
        check = files.decoded(CheckResult, CHECK_SCHEMA, document, result_file)
        printing.print_check(check, details)
        return

    result = files.load(result_file, document)
    try:
        printing.print_result(result, details, file_for_next_steps, arguments)
        printing.print_answer(result)
    finally:
        # The page is written even if standard output is a closed pipe.
        if html:
            files.write_atomically(html, page.of_result(result, file_for_next_steps))


def compare(
    names: Annotated[
        list[str] | None,
        flags.argument(
            "RESULT.json | SCRIPT | TARGET",
            "Two or more files that --output saved. Without files, the latest tuning is set beside its"
            " --like macos twin.",
        ),
    ] = None,
    markdown: Annotated[
        bool, flags.option("--markdown", "Print Markdown for a bug report, snippet included.", flags.OUTPUT)
    ] = False,
    html: flags.Html = None,
) -> None:
    """Put machines side by side, and print one snippet that suits them all."""
    compared = comparison.compare(_results_to_compare(names or [], html))
    try:
        if markdown:
            printing.print_text(as_markdown(layout.comparison_for_a_bug_report(compared)))
        else:
            screen.print_comparison(terminal.stderr_console(), compared)
            workloads = [result.workload for result in compared.results]
            printing.print_snippet(compared.snippet, file_name_for(workloads))
    finally:
        # The page is written even if standard output is a closed pipe.
        if html:
            files.write_atomically(html, page.of_comparison(compared))


def _results_to_compare(names: list[str], html: Path | None) -> list[tuple[Path, Result]]:
    """Load the files that the user has named, or else two saved tunings of one workload.

    Of those two, one ran with `--like`, which imitates another platform, and one without. Each result comes
    with a path, whose stem is the title of its column.
    """
    if not names:
        titled_files = saved.for_compare(None)
    elif len(names) == 1 and not saved.is_a_result_file(names[0]):
        titled_files = saved.for_compare(names[0])
    else:
        titled_files = [(name, Path(name)) for name in names]

    paths = [path for _, path in titled_files]
    flags.check_outputs({"--html": html}, *paths)
    return [(Path(title), files.load(path)) for title, path in titled_files]
