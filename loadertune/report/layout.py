"""Lays a result or a comparison out as a list of blocks, which any renderer can show.

The sentences come from story.py. The screen, the page and a notebook's cell differ only in which parts of
that story and which tables they list, and in what order. The screen leads with what the user has to do, and
leaves the rest to `--details`. The page holds everything.
"""

from collections.abc import Sequence

from loadertune.report import extra_code, next_steps, verdict, wording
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
from loadertune.report.story import Story, is_optional, story_of
from loadertune.results import Estimate, Finding, Result
from loadertune.units import format_seconds

_MOST_FINDINGS_ON_SCREEN = 100
_TONES: dict[verdict.Kind, Tone] = {
    "Faster": Tone.GOOD_VERDICT,
    "Already as good as it gets": Tone.GOOD_VERDICT,
    "Limited by loading": Tone.OPEN_VERDICT,
    "Held back": Tone.OPEN_VERDICT,
    "Not settled": Tone.OPEN_VERDICT,
    "Slower but correct": Tone.BAD_VERDICT,
}


def short_screen(result: Result, saved: str | None, arguments: Sequence[str] = ()) -> list[Block]:
    """Lay out the default terminal report: the verdict, problems, main figures and next commands.

    `saved` is the result file that the suggested commands name, or None if they find the result without one.
    `arguments` are the script's own, for the `exec` command.
    """
    story = story_of(result)
    notes = story.notes
    more = "More: --details."
    if next_steps.commands(result, saved) and any(is_optional(note) for note in notes):
        # Suggestions to tune again would compete with the commands that use this answer.
        notes = [note for note in notes if not is_optional(note)]
        more = "More, and what might be faster still: --details."
    return [
        _lead(result, story, [story.other_loaders]),
        *_problems_on_screen(result, story, details=False),
        *_main_rows(result),
        *_paragraphs(story.code),
        *_notes_in_brief(result, notes),
        *_what_to_do(result, saved, arguments),
        Paragraph(wording.joined(wording.assumptions_in_brief(result), more), Tone.DIM),
    ]


def detailed_screen(result: Result, saved: str | None, arguments: Sequence[str] = ()) -> list[Block]:
    """Lay out the terminal report for `--details`, with every finding, table and assumption."""
    story = story_of(result, details=True)
    return [
        _lead(result, story, [wording.parts_of_the_whole_run(result), *verdict.of_other_loaders(result)]),
        *_paragraphs(story.code),
        *_problems_on_screen(result, story, details=True),
        *_notes_in_full(story),
        *_paragraphs(wording.about_torchs_warning(result)),
        _title(result),
        *_settings_table(result, wording.worth_comparing(result)),
        *_nodes_table(result),
        *_sizing_table(result),
        *_paragraphs(wording.probes(result)),
        _method(result, Tone.PLAIN),
        *_paragraphs(*next_steps.where_to_paste(result)),
        *_what_to_do(result, saved, arguments),
    ]


def page(result: Result, saved: str | None, plots: Sequence[Block]) -> list[Block]:
    """Lay out the HTML page of a result, which has everything, including the plots and the snippet."""
    story = story_of(result, details=True)
    notes: list[Block] = [callout(finding) for finding in (*story.notes, *story.background)]
    if notes:
        notes.insert(0, Heading("Findings"))

    return [
        _title(result),
        _verdict(story),
        *_paragraphs(wording.parts_of_the_whole_run(result), *verdict.of_other_loaders(result)),
        *_paragraphs(story.code, story.data, story.limit),
        *map(callout, story.problems),
        *_paragraphs(wording.about_torchs_warning(result), next_steps.shortcut(result)),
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
    """Lay out what a notebook shows when a result is the value of a cell."""
    story = story_of(result, details=True)
    return [
        Paragraph(str(story.verdict), Tone.STRONG),
        *_paragraphs(story.code, story.data, story.limit),
        *_settings_table(result, wording.worth_comparing(result)),
        *plots,
        *map(callout, [*story.problems, *story.notes, *story.background]),
        _method(result, Tone.PLAIN),
        # A cell runs no script, so the code has no button to copy it.
        Verbatim(result.recommendation.snippet),
    ]


def callout(finding: Finding, with_fix: bool = True) -> Callout:
    """Return the block that shows a finding, with its command or traceback if `with_fix` is set."""
    fix = finding.fix if with_fix else ""
    return Callout(finding.code, finding.level, wording.finding_text(finding), fix)


def _paragraphs(*texts: str | None) -> list[Block]:
    """Return a paragraph for each text, skipping those that are None or empty."""
    return [Paragraph(text) for text in texts if text]


def _title(result: Result) -> Block:
    """Return the name of what was tuned, above a line that describes the machine."""
    return Group([Title(result.workload.target), Paragraph(wording.machine_line(result.machine), Tone.DIM)])


def _verdict(story: Story) -> Block:
    """Return the verdict as a paragraph whose colour says whether it is good, open or bad."""
    return Paragraph(str(story.verdict), _TONES[story.verdict.kind])


def _lead(result: Result, story: Story, about_other_loaders: Sequence[str | None]) -> Block:
    """Return the top of the screen: the verdict, other loaders, the data check and the bottleneck.

    `story` has those sentences. A tuning with `--like` also gets a line on which platform it imitated.
    """
    blocks = [_verdict(story), *_paragraphs(wording.joined(*about_other_loaders))]
    if result.machine.like:
        blocks.append(Paragraph(f"{wording.place(result.machine)}.", Tone.CAUTION))
    blocks += _paragraphs(story.data, story.limit)
    return Group(blocks)


def _method(result: Result, tone: Tone) -> Block:
    """Return the paragraph that says which run the figures assume, and how they were measured."""
    return Paragraph(wording.joined(wording.assumptions(result), wording.method(result)), tone)


def _problems_on_screen(result: Result, story: Story, details: bool) -> list[Block]:
    """Return a highlighted block for each problem that the terminal report shows."""
    blocks: list[Block] = []
    for finding in story.problems[:_MOST_FINDINGS_ON_SCREEN]:
        # The short screen shows a traceback only if it is about the user's own settings.
        is_traceback = "\n" in finding.fix
        with_fix = details or not is_traceback or finding.rules_out(result.baseline.settings)
        blocks.append(callout(finding, with_fix))
    return blocks


def _notes_in_brief(result: Result, notes: list[Finding]) -> list[Block]:
    """Return these notes as one group of short paragraphs, for the report without `--details`.

    If torch will warn that the answer has more workers than cores, a sentence on that is added.
    """
    texts = [wording.finding_text(note, details=False) for note in notes[:_MOST_FINDINGS_ON_SCREEN]]
    warning = wording.about_torchs_warning(result)
    if warning:
        texts.append(warning)
    if not texts:
        return []
    return [Group(_paragraphs(*texts))]


def _notes_in_full(story: Story) -> list[Block]:
    """Return every note for `--details`, even those that ask nothing of the user, with its fix."""
    blocks: list[Block] = []
    for note in [*story.notes, *story.background][:_MOST_FINDINGS_ON_SCREEN]:
        if note.level == "problem":
            blocks.append(callout(note))
        else:
            blocks.append(Paragraph(wording.finding_text(note)))
            blocks.append(Verbatim(note.fix))
    if not blocks:
        return []
    return [Group(blocks)]


def _what_to_do(result: Result, saved: str | None, arguments: Sequence[str]) -> list[Block]:
    """Return the answer's keywords, the script's own flags that give it, and the commands that use it."""
    blocks = _paragraphs(*next_steps.keywords_as_code(result))
    flags = next_steps.shortcut(result)
    if flags:
        blocks.append(Paragraph(flags, Tone.STRONG))
    blocks += _commands(result, saved, arguments)
    if not blocks:
        return []
    return [Group(blocks)]


def _commands(result: Result, saved: str | None, arguments: Sequence[str] = ()) -> list[Block]:
    """Return a block with the suggested `exec` and `apply` commands, or no block if there are none."""
    steps = next_steps.commands(result, saved, arguments)
    if not steps:
        return []
    return [Commands(steps)]


def _main_rows(result: Result) -> list[Block]:
    """Return the default terminal report's table, which compares the answer with the main alternatives.

    For a dataset or a loader, those are the best keywords alone and the user's present settings. A script
    (which has a `site`) gets a table only if its answer has extra code, to compare with keywords alone.
    """
    if result.workload.site is None:
        return _settings_table(result, wording.main_estimates(result))
    # A script's verdict has all that a table would, unless there is also a time for keywords alone.
    seconds = extra_code.seconds_of(result)
    if seconds is None:
        return []
    with_code, without_code = seconds
    rows = [
        Row("With the extra code", [format_seconds(with_code)], is_chosen=True),
        Row("Keywords alone", [format_seconds(without_code)]),
    ]
    return [Table(["", "Whole run"], rows, Fit.COMPACT)]


def _settings_table(result: Result, estimates: list[Estimate]) -> list[Block]:
    """Return a table with a row of times for each estimate, in which the answer is marked."""
    if not estimates:
        return []
    rows = []
    for estimate in estimates:
        is_chosen = estimate.settings == result.recommendation.settings
        rows.append(Row(wording.label(estimate, result), wording.figures(estimate), is_chosen=is_chosen))
    table = Table(["Settings", *wording.COLUMNS], rows, essential_columns=2)
    return [table, *_paragraphs(extra_code.legend_of(estimates, result))]


def _nodes_table(result: Result) -> list[Block]:
    """Return a table with a row for each machine of a distributed run, or nothing if it is not one."""
    if not result.nodes:
        return []
    rows = [Row(name, cells) for name, cells in wording.node_rows(result)]
    return [Table(["Node", *wording.NODE_COLUMNS], rows)]


def _sizing_table(result: Result) -> list[Block]:
    """Return a table of how many workers are enough for training steps of various lengths.

    There is none if the training step's time was known.
    """
    sizing = wording.sizing(result)
    if not sizing:
        return []
    steps = [step for step, _ in sizing]
    workers = [count for _, count in sizing]
    return [Table(["For a step of at least", *steps], [Row("these workers are enough", workers)], Fit.TURN)]


def comparison_screen(comparison: Comparison) -> list[Block]:
    """Lay out `loadertune compare` for the terminal: warnings, the table and its explanation."""
    return [
        *map(Alert, comparison.warnings),
        _comparison_table(comparison),
        *_paragraphs(*comparison.explanation),
        Paragraph(comparison.advice, Tone.STRONG),
    ]


def comparison_for_a_bug_report(comparison: Comparison) -> list[Block]:
    """Lay out a comparison for Markdown, which is the screen followed by the snippet."""
    return [*comparison_screen(comparison), Snippet(comparison.snippet)]


def comparison_page(comparison: Comparison, plots: Sequence[Block]) -> list[Block]:
    """Lay out the HTML page of a comparison, which ends with each result's verdict and findings."""
    blocks: list[Block] = [
        Title(comparison.title),
        *map(Alert, comparison.warnings),
        *_paragraphs(*comparison.explanation, comparison.advice),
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
    """Return the table that has a column for each of the compared results."""
    rows = [Row(name, cells) for name, cells in comparison.rows]
    return Table(["", *comparison.names], rows, Fit.SPLIT)
