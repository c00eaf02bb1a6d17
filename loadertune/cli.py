"""The command line: parse, call, print. Standard output carries the snippet and nothing else."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from loadertune import api
from loadertune.errors import LoadertuneError
from loadertune.model.result import Result
from loadertune.report import comparison, files, page, terminal
from loadertune.report.markdown import markdown_of
from loadertune.version import VERSION

INTERRUPTED = 130
RUN, LIMITS, SEARCH, OUTPUT = "Your run", "Limits", "Search", "Output"


class TuneByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, "--help", "-h", "--version"):
            args = ["tune", *args]
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=TuneByDefault,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(name: str, text: str, panel: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


HtmlFile = Annotated[Path | None, _option("--html", "Draw it on one self-contained page.", OUTPUT, "FILE")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"loadertune {VERSION}")
        raise typer.Exit


@app.callback()
def loadertune(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Find the fastest PyTorch DataLoader settings that still deliver your data.

    Start with: loadertune my_module:MyDataset

    Its options: loadertune tune --help
    """


@app.command()
def tune(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help=(
                "module:name or file.py:name of a Dataset, a DataLoader, or what returns one. It may be"
                " called: 'data:Photos(\"train\", size=224)'"
            ),
        ),
    ],
    batch_size: Annotated[
        str | None, _option("--batch-size", "32 unless given; never tuned.", RUN, "N|none")
    ] = None,
    collate_fn: Annotated[
        str | None, _option("--collate-fn", "Your collate function.", RUN, "MODULE:NAME")
    ] = None,
    no_shuffle: Annotated[bool, _option("--no-shuffle", "Read a map-style dataset in order.", RUN)] = False,
    epochs: Annotated[int, _option("--epochs", "The run to optimise for; 10 unless given.", RUN, "N")] = 10,
    batches: Annotated[
        int | None, _option("--batches", "Batches in an epoch, for a stream or a run cut short.", RUN, "N")
    ] = None,
    step_time: Annotated[str, _option("--step-time", "The training step, such as 50ms.", RUN, "TIME")] = "0",
    budget: Annotated[
        str, _option("--budget", "The most time to spend; 60s unless given.", LIMITS, "TIME")
    ] = "60s",
    max_workers: Annotated[
        int | None, _option("--max-workers", "The most workers to try.", LIMITS, "N")
    ] = None,
    max_memory: Annotated[
        str | None, _option("--max-memory", "For the whole loader, such as 8GB.", LIMITS, "SIZE")
    ] = None,
    contexts: Annotated[
        str | None, _option("--contexts", "Any of fork,forkserver,spawn.", LIMITS, "A,B")
    ] = None,
    like: Annotated[
        str | None, _option("--like", "Search under macos or windows rules.", SEARCH, "PLATFORM")
    ] = None,
    sampler: Annotated[
        str, _option("--sampler", "structured (the default), tpe or grid.", SEARCH, "NAME")
    ] = "structured",
    no_remedies: Annotated[bool, _option("--no-remedies", "Keywords only, no set-up lines.", SEARCH)] = False,
    out_of_order: Annotated[bool, _option("--out-of-order", "Also try in_order=False.", SEARCH)] = False,
    study: Annotated[
        Path | None, _option("--study", "Keep trials here, and resume from them.", SEARCH, "FILE")
    ] = None,
    output: Annotated[Path | None, _option("--output", "Save the result as JSON.", OUTPUT, "FILE")] = None,
    html: HtmlFile = None,
    verbose: Annotated[bool, _option("--verbose", "Show what your dataset prints.", OUTPUT)] = False,
) -> None:
    """Measure, search, and print kwargs to paste. This is the default command."""
    files.check_distinct({"--output": output, "--html": html, "--study": study})
    if output:
        files.check_writable(output, "--output")
    _check_html(html)
    result = api.tune(
        target,
        batch_size=_batch_size(batch_size),
        collate_fn=collate_fn,
        shuffle=not no_shuffle,
        epochs=epochs,
        batches=batches,
        step_time=step_time,
        budget=budget,
        max_workers=max_workers,
        max_memory=max_memory,
        contexts=contexts,
        like=like,
        sampler=sampler,
        remedies=not no_remedies,
        out_of_order=out_of_order,
        study=study,
        progress=True,
        verbose=verbose,
    )
    try:
        _print(result)
    finally:  # neither a closed pipe nor a full disk may cost the other copy
        if output:
            files.save(result, output)
    if html:
        files.write_atomically(html, page.of_result(result))
    if result.interrupted:
        raise typer.Exit(INTERRUPTED)


@app.command()
def show(
    result_file: Annotated[Path, typer.Argument(metavar="RESULT.json", help="A file saved by --output.")],
    html: HtmlFile = None,
) -> None:
    """Print a saved result again, or draw it."""
    _check_html(html, result_file)
    result = files.load(result_file)
    _print(result)
    if html:
        files.write_atomically(html, page.of_result(result))


@app.command()
def compare(
    result_files: Annotated[
        list[Path], typer.Argument(metavar="A.json B.json ...", help="Files saved by --output.")
    ],
    markdown: Annotated[
        bool, _option("--markdown", "Print Markdown for a bug report, snippet included.", OUTPUT)
    ] = False,
    html: HtmlFile = None,
) -> None:
    """Put machines side by side, and print one snippet for all."""
    _check_html(html, *result_files)
    compared = comparison.compare([(path, files.load(path)) for path in result_files])
    if markdown:
        sys.stdout.buffer.write(markdown_of(compared).encode())  # UTF-8 whatever the console's code page
    else:
        terminal.print_comparison(terminal.stderr_console(), compared)
        _print_snippet(compared.snippet)
    if html:
        files.write_atomically(html, page.of_comparison(compared))


def _check_html(html: Path | None, *results: Path) -> None:
    if html:
        for path in results:
            files.check_distinct({"the result": path, "--html": html})
        files.check_writable(html, "--html")
        page.check_can_draw()


def _batch_size(text: str | None) -> int | Literal["default"] | None:
    if text is None:
        return "default"
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise LoadertuneError(f"--batch-size needs a whole number from 1 up or none, not {text!r}.")
    return int(text)


def _print(result: Result) -> None:
    terminal.print_result(terminal.stderr_console(), result)
    _print_snippet(result.recommendation.snippet)


def _print_snippet(snippet: str) -> None:
    print(snippet, end="", flush=True)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    try:
        app(prog_name="loadertune")
    except LoadertuneError as error:
        terminal.print_error(terminal.stderr_console(), str(error))
        sys.exit(error.exit_code)
