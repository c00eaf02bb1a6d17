"""A result in the terminal: the verdict, then any problem, then what to do. The rest is for --details."""

from rich.console import Console
from rich.table import Column, Table

from loadertune.model.options import ALLOWABLE
from loadertune.report import next_steps, verdict, wording
from loadertune.report.terminal import WIDTH, plain, say
from loadertune.results import Estimate, Finding, Result

_STYLES = {"Slower but correct": "bold red", "Not settled": "bold yellow"}
_NOT_URGENT = (  # as notes, these ask nothing of the user
    *("budget-extended", "cold-reads", "defined-in-main", "files-kept", "gain-projected", "keeps-workers"),
    *("loaders-seen", "no-main-guard", "outer-stages", "own-cache", "slow-sampler", "slow-start"),
    "uneven-epoch",
)
_NARROW = 64  # columns, below which a table keeps only its last figures
_MOST_FINDINGS = 100


def print_result(console: Console, result: Result, details: bool = False, saved: str | None = None) -> None:
    """`saved` names the result's file, if it has one."""
    lead, is_a_script = verdict.verdict_of(result), result.workload.site is not None
    console.print()
    say(console, str(lead), _STYLES.get(lead.kind, "bold green"))
    if result.machine.like:
        say(console, f"{wording.place(result.machine)}.", "yellow")
    others = verdict.of_other_loaders(result) if details else [verdict.in_brief(result)]
    if sentences := " ".join(filter(None, (wording.waiting(result), *others))):
        say(console, sentences)
    console.print()
    findings = [f for f in wording.by_urgency(result) if f != lead.quotes][:_MOST_FINDINGS]
    named = [f for f in findings if _is_a_problem(f, result)]
    for finding in named:
        _print_problem(console, finding, details or finding.rules_out(result.baseline.settings))
    notes = [f for f in findings if f not in named and (details or _is_urgent(f, result))]
    for finding in notes:
        say(console, wording.finding_text(finding, details))
        _print_fix(console, finding.fix if details else "")
    if notes:
        console.print()
    if details:
        _print_details(console, result)
    elif result.estimates and not is_a_script:
        chosen = result.recommendation.settings, result.baseline.settings
        console.print(
            _table(console, result, [e for e in wording.worth_comparing(result) if e.settings in chosen])
        )
        console.print()
    _print_next_steps(console, result, saved)
    if not details:
        say(console, f"{wording.assumptions_in_brief(result)} More: --details.", "dim")
        console.print()


def _is_a_problem(finding: Finding, result: Result) -> bool:
    holds_back = bool(finding.bans) and finding.code in ALLOWABLE
    return finding.level == "problem" or holds_back or finding.rules_out(result.baseline.settings)


def _is_urgent(finding: Finding, result: Result) -> bool:
    if finding.code.startswith("limited-by"):  # a script's screen says how long training waits instead
        return not (result.workload.site and next_steps.changes_anything(result))
    return finding.code not in _NOT_URGENT or finding in wording.against_every_worker(result)


def _print_next_steps(console: Console, result: Result, saved: str | None) -> None:
    if flags := next_steps.shortcut(result):
        say(console, flags, "bold")
    steps = next_steps.commands(result, saved or "RESULT.json")
    widest = max((len(purpose) for purpose, _ in steps), default=0)
    fits = all(widest + 2 + len(command) <= console.width for _, command in steps)
    for purpose, command in steps:
        label = f"{purpose + ':':<{widest + 2}}" if fits else f"{purpose}:\n  "
        console.print(plain(label, "bold") + plain(command, "cyan"), soft_wrap=True)
    if steps and not saved:
        say(console, "For these, tune with --output RESULT.json.")
    if steps:
        console.print()


def _print_details(console: Console, result: Result) -> None:
    say(console, result.workload.target, "bold")
    say(console, wording.machine_line(result.machine), "dim")
    console.print()
    tables = [_table(console, result, wording.worth_comparing(result))] * bool(result.estimates)
    tables += [_nodes(result)] * bool(result.nodes) + [_sizing(console, result)] * bool(
        wording.sizing(result)
    )
    for table in tables:
        console.print(table)
        console.print()
    method = f"{wording.assumptions(result)} {wording.method(result)}"
    for paragraph in filter(None, (wording.probes(result), method, *next_steps.where_to_paste(result))):
        say(console, paragraph)
        console.print()


def _print_problem(console: Console, finding: Finding, with_a_traceback: bool) -> None:
    say(console, finding.code, "bold yellow")
    say(console, wording.finding_text(finding), indent=2)
    _print_fix(console, finding.fix if with_a_traceback or "\n" not in finding.fix else "")
    console.print()


def _print_fix(console: Console, fix: str) -> None:
    for line in fix.splitlines()[-_MOST_FINDINGS:]:
        console.print(plain(f"    {line}", "cyan"), soft_wrap=len(line) <= WIDTH - 4)


def _wide_table(title: str, columns: tuple[str, ...]) -> Table:
    first = Column(f"  {title}", ratio=1, overflow="fold")
    others = (Column(name, justify="right", no_wrap=True) for name in columns)
    return Table(
        first, *others, box=None, pad_edge=False, header_style="dim", padding=(0, 0, 0, 2), expand=True
    )


def _table(console: Console, result: Result, estimates: list[Estimate]) -> Table:
    first = -2 if console.width < _NARROW else 0
    table = _wide_table("Settings", wording.COLUMNS[first:])
    for estimate in estimates:
        chosen = estimate.settings == result.recommendation.settings
        label = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
        label.add_row(">" if chosen else " ", wording.label(estimate, result))
        table.add_row(label, *wording.figures(estimate)[first:], style="bold" if chosen else "")
    return table


def _nodes(result: Result) -> Table:
    table = _wide_table("Node", wording.NODE_COLUMNS)
    for name, cells in wording.node_rows(result):
        table.add_row(plain(f"  {name}"), *cells)
    return table


def _sizing(console: Console, result: Result) -> Table:
    rows = [("For a step of at least", "these workers are enough"), *wording.sizing(result)]
    table = Table(box=None, pad_edge=False, show_header=False)
    if console.width >= _NARROW:
        table.add_column()
        for _ in rows[1:]:
            table.add_column(justify="right")
    for row in rows if console.width < _NARROW else zip(*rows, strict=True):
        table.add_row(*row)
    return table
