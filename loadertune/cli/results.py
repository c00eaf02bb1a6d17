"""`show` and `compare`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

from loadertune.answer.names import file_name_for
from loadertune.answer.snippet import is_long, workloads_of
from loadertune.cli import flags
from loadertune.errors import LoadertuneError
from loadertune.handoff.model import HANDOFF_SCHEMA, Handoff
from loadertune.handoff.table import text_of
from loadertune.report import checkup, comparison, files, layout, page, screen, terminal
from loadertune.report.markdown import render as as_markdown
from loadertune.results import Result
from loadertune.results.checkup import CHECK_SCHEMA, CheckResult

ResultFile = Annotated[Path, flags.argument("RESULT.json", "A file saved by --output.")]


def show(result_file: ResultFile, html: flags.Html = None, details: flags.Details = False) -> None:
    """Print a saved result again, or draw it."""
    flags.check_outputs({"--html": html}, result_file)
    document = files.read_json(result_file)
    command = files.other_command_of(document)
    if command and html:
        raise LoadertuneError(
            f"--html draws tunings, and {result_file} is from `loadertune {command}`. Drop it."
        )
    if command == "handoff":
        print_text(text_of(files.decoded(Handoff, HANDOFF_SCHEMA, document, result_file)))
        return
    if command == "check":
        print_check(files.decoded(CheckResult, CHECK_SCHEMA, document, result_file), details)
        return
    result = files.load(result_file, document)
    try:
        print_result(result, details, result_file)
    finally:
        if html:
            files.write_atomically(html, page.of_result(result, str(result_file)))


def compare(
    result_files: Annotated[list[Path], flags.argument("A.json B.json ...", "Files saved by --output.")],
    markdown: Annotated[
        bool, flags.option("--markdown", "Print Markdown for a bug report, snippet included.", flags.OUTPUT)
    ] = False,
    html: flags.Html = None,
) -> None:
    """Put machines side by side, and print one snippet for all."""
    flags.check_outputs({"--html": html}, *result_files)
    compared = comparison.compare([(path, files.load(path)) for path in result_files])
    try:
        if markdown:
            print_text(as_markdown(layout.comparison_for_a_bug_report(compared)))
        else:
            screen.print_comparison(terminal.stderr_console(), compared)
            _print_snippet(compared.snippet, file_name_for(result.workload for result in compared.results))
    finally:
        if html:
            files.write_atomically(html, page.of_comparison(compared))


def print_result(result: Result, details: bool, saved: Path | None) -> None:
    screen.print_result(terminal.stderr_console(), result, details, str(saved) if saved else None)
    _print_snippet(result.recommendation.snippet, file_name_for(workloads_of(result)))


def print_check(result: CheckResult, details: bool) -> None:
    """A check has no snippet, so its report is the answer, and goes to standard output."""
    terminal.print_blocks(terminal.stdout_console(), checkup.screen(result, details))


def _print_snippet(snippet: str, file_name: str) -> None:
    """A long one would scroll the verdict off a terminal, which gets its last part and a file."""
    if not is_long(snippet):
        print(snippet, end="", flush=True)
        return
    console, lines = terminal.stderr_console(), snippet.count("\n")
    terminal.say(console, f"The answer has {lines} lines. Save it as {file_name}, and import from it.")
    if sys.stdout.isatty():
        path = Path(tempfile.mkdtemp(prefix="loadertune-"), file_name)
        path.write_text(snippet, encoding="utf-8")
        console.print(terminal.plain(f"It is in {path}, and ends:\n"), soft_wrap=True)
        snippet = snippet[max(0, snippet.find("# Use as")) :]
    print(snippet, end="", flush=True)


def print_text(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # UTF-8 whatever the console's code page
    sys.stdout.buffer.flush()
