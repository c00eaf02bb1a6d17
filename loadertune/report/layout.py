"""Lays a result or a comparison out as a list of blocks, which any renderer can show.

Each part of a report, such as the verdict or the table of settings, is made by one function here. The screen,
the page and a notebook's cell differ only in which parts they list, and in what order. The screen leads with
what the user has to do, and leaves the rest to `--details`. The page holds everything.
"""

from collections.abc import Sequence

from loadertune.findings import table as finding_table
from loadertune.report import next_steps, verdict, wording
from loadertune.report.blocks import (
    Alert,
    Block,
    Callout,
    Commands,
    Fit,
    Group,
    Heading,
    Paragraph,
    Row,
    Snippet,
    Table,
    Title,
    Tone,
    Verbatim,
)
from loadertune.report.comparison import Comparison
from loadertune.results import Estimate, Finding, Result, Section

# Commands name this file if the result was not saved.
UNSAVED = "RESULT.json"
_MOST_FINDINGS_ON_SCREEN = 100
_TONES: dict[verdict.Kind, Tone] = {
    "Faster": Tone.GOOD_VERDICT,
    "Already as good as it gets": Tone.GOOD_VERDICT,
    "Not settled": Tone.OPEN_VERDICT,
    "Slower but correct": Tone.BAD_VERDICT,
}


def short_screen(result: Result, saved: str | None) -> list[Block]:
    """`saved` names the result's file, if it has one."""
    return [
        _lead(result, [verdict.in_brief(result)]),
        *_findings_on_screen(result, details=False),
        *_answer_against_baseline(result),
        *_what_to_do(result, saved),
        Paragraph(wording.joined(wording.assumptions_in_brief(result), "More: --details."), Tone.DIM),
    ]


def detailed_screen(result: Result, saved: str | None) -> list[Block]:
    return [
        _lead(result, [wording.parts_of_the_whole_run(result), *verdict.of_other_loaders(result)]),
        *_findings_on_screen(result, details=True),
        _title(result),
        *_settings_table(result, wording.worth_comparing(result)),
        *_nodes_table(result),
        *_sizing_table(result),
        *_paragraphs(wording.probes(result)),
        _method(result, Tone.PLAIN),
        *_paragraphs(*next_steps.where_to_paste(result)),
        *_what_to_do(result, saved),
    ]


def page(result: Result, saved: str, plots: Sequence[Block]) -> list[Block]:
    problems: list[Block] = []
    notes: list[Block] = []
    for finding in _findings_beyond_the_verdict(result):
        if finding.level == "problem" or finding.rules_out(result.baseline.settings):
            problems.append(callout(finding))
        else:
            notes.append(callout(finding))
    if notes:
        notes.insert(0, Heading("Findings"))

    return [
        _title(result),
        _verdict(result),
        *_paragraphs(wording.waiting(result), wording.parts_of_the_whole_run(result)),
        *_paragraphs(*verdict.of_other_loaders(result)),
        *problems,
        *_paragraphs(next_steps.shortcut(result)),
        *_commands(result, saved),
        *_paragraphs(*next_steps.where_to_paste(result)),
        Snippet(result.recommendation.snippet),
        *_settings_table(result, wording.worth_comparing(result)),
        *plots,
        *_nodes_table(result),
        *notes,
        *_sizing_table(result),
        *_paragraphs(wording.probes(result)),
        _method(result, Tone.DIM),
    ]


def notebook_cell(result: Result, plots: Sequence[Block]) -> list[Block]:
    return [
        Paragraph(str(verdict.verdict_of(result)), Tone.STRONG),
        *_settings_table(result, wording.worth_comparing(result)),
        *plots,
        *map(callout, result.findings),
        _method(result, Tone.PLAIN),
        # A cell runs no script, so the code has no button to copy it.
        Verbatim(result.recommendation.snippet),
    ]


def callout(finding: Finding, with_fix: bool = True) -> Callout:
    fix = finding.fix if with_fix else ""
    return Callout(finding.code, finding.level, wording.finding_text(finding), fix)


def _paragraphs(*texts: str | None) -> list[Block]:
    return [Paragraph(text) for text in texts if text]


def _title(result: Result) -> Block:
    return Group([Title(result.workload.target), Paragraph(wording.machine_line(result.machine), Tone.DIM)])


def _verdict(result: Result) -> Block:
    lead = verdict.verdict_of(result)
    return Paragraph(str(lead), _TONES[lead.kind])


def _lead(result: Result, about_other_loaders: Sequence[str | None]) -> Block:
    """The top of the screen: the verdict, and what must be read together with it."""
    blocks = [_verdict(result)]
    if result.machine.like:
        blocks.append(Paragraph(f"{wording.place(result.machine)}.", Tone.CAUTION))
    blocks += _paragraphs(wording.joined(wording.waiting(result), *about_other_loaders))
    return Group(blocks)


def _method(result: Result, tone: Tone) -> Block:
    return Paragraph(wording.joined(wording.assumptions(result), wording.method(result)), tone)


def _findings_beyond_the_verdict(result: Result) -> list[Finding]:
    """The findings that the verdict does not already quote, the most urgent first."""
    quoted = verdict.verdict_of(result).quotes
    return [finding for finding in wording.by_urgency(result) if finding != quoted]


def _findings_on_screen(result: Result, details: bool) -> list[Block]:
    """Each problem stands under its code. The notes follow as one group of bare sentences."""
    problems: list[Block] = []
    notes: list[Block] = []
    for finding in _findings_beyond_the_verdict(result)[:_MOST_FINDINGS_ON_SCREEN]:
        if _is_a_problem(finding, result):
            # The short screen shows a traceback only if it is about the user's own settings.
            is_traceback = "\n" in finding.fix
            with_fix = details or not is_traceback or finding.rules_out(result.baseline.settings)
            problems.append(callout(finding, with_fix))
        elif details:
            notes.append(Paragraph(wording.finding_text(finding)))
            notes.append(Verbatim(finding.fix))
        elif _is_urgent(finding, result):
            notes.append(Paragraph(wording.finding_text(finding, details=False)))
    if notes:
        return [*problems, Group(notes)]
    return problems


def _is_a_problem(finding: Finding, result: Result) -> bool:
    if finding.level == "problem" or finding.rules_out(result.baseline.settings):
        return True
    # A note that holds the answer back needs its code shown, so that the user can give it to --allow.
    return bool(finding.bans) and finding_table.kind_of(finding).may_be_allowed


def _is_urgent(note: Finding, result: Result) -> bool:
    kind = finding_table.kind_of(note)
    if kind.section is Section.BOTTLENECK:
        # Where a script gets new settings, the screen says how long training waits instead.
        is_a_script = result.workload.site is not None
        return not (is_a_script and next_steps.changes_anything(result))
    return kind.is_urgent or note in wording.against_every_worker(result)


def _what_to_do(result: Result, saved: str | None) -> list[Block]:
    """The script's own flags that give the answer, and the commands that use it."""
    blocks: list[Block] = []
    flags = next_steps.shortcut(result)
    if flags:
        blocks.append(Paragraph(flags, Tone.STRONG))
    commands = _commands(result, saved or UNSAVED)
    blocks += commands
    if commands and not saved:
        blocks.append(Paragraph(f"For these, tune with --output {UNSAVED}."))
    return [Group(blocks)] if blocks else []


def _commands(result: Result, saved: str) -> list[Block]:
    steps = next_steps.commands(result, saved)
    return [Commands(steps)] if steps else []


def _answer_against_baseline(result: Result) -> list[Block]:
    # A script's screen says how long training waits instead.
    if result.workload.site is not None:
        return []
    both = (result.recommendation.settings, result.baseline.settings)
    estimates = [estimate for estimate in wording.worth_comparing(result) if estimate.settings in both]
    return _settings_table(result, estimates)


def _settings_table(result: Result, estimates: list[Estimate]) -> list[Block]:
    if not estimates:
        return []
    rows = []
    for estimate in estimates:
        is_chosen = estimate.settings == result.recommendation.settings
        rows.append(Row(wording.label(estimate, result), wording.figures(estimate), is_chosen=is_chosen))
    return [Table(["Settings", *wording.COLUMNS], rows, essential_columns=2)]


def _nodes_table(result: Result) -> list[Block]:
    if not result.nodes:
        return []
    rows = [Row(name, cells) for name, cells in wording.node_rows(result)]
    return [Table(["Node", *wording.NODE_COLUMNS], rows)]


def _sizing_table(result: Result) -> list[Block]:
    sizing = wording.sizing(result)
    if not sizing:
        return []
    steps = [step for step, _ in sizing]
    workers = [count for _, count in sizing]
    return [Table(["For a step of at least", *steps], [Row("these workers are enough", workers)], Fit.TURN)]


def comparison_screen(comparison: Comparison) -> list[Block]:
    return [
        *map(Alert, comparison.warnings),
        _comparison_table(comparison),
        *_paragraphs(*comparison.explanation),
    ]


def comparison_for_a_bug_report(comparison: Comparison) -> list[Block]:
    return [*comparison_screen(comparison), Snippet(comparison.snippet)]


def comparison_page(comparison: Comparison, plots: Sequence[Block]) -> list[Block]:
    blocks: list[Block] = [
        Title(comparison.title),
        *map(Alert, comparison.warnings),
        *_paragraphs(*comparison.explanation),
        Snippet(comparison.snippet),
        _comparison_table(comparison),
        *plots,
    ]
    for name, result in zip(comparison.names, comparison.results, strict=True):
        blocks.append(Heading(f"{name} ({wording.place(result.machine)})"))
        blocks.append(Paragraph(str(verdict.verdict_of(result))))
        blocks.extend(map(callout, result.findings))
    return blocks


def _comparison_table(comparison: Comparison) -> Block:
    rows = [Row(name, cells) for name, cells in comparison.rows]
    return Table(["", *comparison.names], rows, Fit.SPLIT)
