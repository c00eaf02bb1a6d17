"""Lays out what `loadertune check` found: each loader with its findings, and last of all the verdict."""

from loadertune.findings import table
from loadertune.findings.data import UNVERIFIED
from loadertune.report import terminal
from loadertune.report.blocks import Block, Callout, Group, Paragraph, Title, Tone
from loadertune.results import Finding
from loadertune.results.checkup import CheckedLoader, CheckResult, Outcome
from loadertune.units import counted, listed, quoted

_MOST_SHOWN = 100  # A file may hold any number of loaders and findings.
_TONES: dict[Outcome, Tone] = {
    "passed": Tone.GOOD_VERDICT,
    "problem": Tone.BAD_VERDICT,
    "unverified": Tone.OPEN_VERDICT,
}
_OUTCOMES: dict[Outcome, str] = {"passed": "passed", "problem": "failed", "unverified": "unverified"}
_PLATFORMS = {"macos": "macOS", "windows": "Windows"}


def screen(result: CheckResult, details: bool) -> list[Block]:
    """Lay out a check for the terminal: each loader, then general notes, then the verdict and advice."""
    blocks = _loaders(result, details)
    notes = [Paragraph(note.message, Tone.DIM) for note in result.notes if details or _is_urgent(note)]
    if notes:
        blocks.append(Group(notes[:_MOST_SHOWN]))
    return [*blocks, Group([*_what_passed(result), _verdict(result), *_advice(result, from_python=False)])]


def as_text(result: CheckResult) -> str:
    """Return a check's report as plain text, for the message of a failed assertion.

    The verdict comes first here, because pytest's summary quotes only the first line.
    """
    blocks = [*_loaders(result, details=False), *_advice(result, from_python=True)]
    return f"{_verdict(result).text}\n\n{terminal.render(blocks).rstrip()}"


def _loaders(result: CheckResult, details: bool) -> list[Block]:
    """Lay out each checked loader: its name, what was checked, its findings and its notes."""
    blocks: list[Block] = []
    for loader in result.loaders[:_MOST_SHOWN]:
        title = loader.name
        if len(result.loaders) > 1:
            title += f": {_OUTCOMES[loader.outcome]}"
        blocks.append(Group([Title(title), Paragraph(_what_was_checked(loader, result))]))
        for finding in loader.findings[:_MOST_SHOWN]:
            blocks.append(Callout(finding.code, finding.level, finding.message, finding.fix))
        blocks += _notes(loader, details)
    return blocks


def _what_was_checked(loader: CheckedLoader, result: CheckResult) -> str:
    """Say which settings the loader was checked with and, if it passed, how much was read."""
    if loader.settings is None:
        return "It was not checked."
    settings = str(loader.settings)
    if result.ranks > 1:
        settings += f", on each of {result.ranks} ranks"
    if result.like:
        settings += f", under the rules of {_PLATFORMS[result.like]}"

    if loader.settings_from == "example":
        text = f"A bare dataset has no settings, so it was checked with {settings}."
    elif loader.settings_from == "asked":
        text = f"Checked with the count that you asked for: {settings}."
    else:
        text = f"Your settings: {settings}."
    if loader.outcome == "passed" and loader.samples_read:
        text += f" {_what_was_read(loader)}"
    return text


def _what_was_read(loader: CheckedLoader) -> str:
    """Say how many samples the check read from a loader that passed."""
    samples = counted(loader.samples_read, "sample")
    if loader.was_read_whole:
        samples = f"the whole epoch of {samples}"
    elif loader.samples_in_all:
        samples = f"{loader.samples_read:,} of its {counted(loader.samples_in_all, 'sample')}"
    if _has_workers(loader):
        return f"The check read {samples}."
    return f"The check loaded {samples}, and without workers nothing can differ."


def _what_passed(result: CheckResult) -> list[Block]:
    """Return a paragraph on what a check with workers looked for, if it passed."""
    if result.outcome != "passed" or not any(_has_workers(loader) for loader in result.loaders):
        return []
    text = (
        "The checks compare samples read with workers and without, and look for repeated randomness and for"
        " state that workers share or miss."
    )
    return [Paragraph(text, Tone.DIM)]


def _has_workers(loader: CheckedLoader) -> bool:
    return loader.settings is not None and loader.settings.num_workers > 0


def _notes(loader: CheckedLoader, details: bool) -> list[Block]:
    """Lay out what `loadertune check` found about a loader that did not count against it.

    Without `details`, a note that asks nothing of the user is left out. One that has `bans`, and so rules out
    settings other than the checked ones, is just listed by its code.
    """
    blocks: list[Block] = []
    codes_elsewhere = []
    for note in loader.notes[:_MOST_SHOWN]:
        if not details and not _is_urgent(note):
            continue
        if note.bans and not details:
            codes_elsewhere.append(note.code)
        else:
            blocks.append(Paragraph(f"Note ({note.code}): {note.message}", Tone.DIM))
    if codes_elsewhere:
        codes = quoted(list(dict.fromkeys(codes_elsewhere)))
        blocks.append(Paragraph(f"Other settings would run into {codes}.", Tone.DIM))
    if not blocks:
        return []
    return [Group(blocks)]


def _is_urgent(note: Finding) -> bool:
    """Return True if the note should be shown even without `--details`."""
    return table.kind_of(note).is_urgent


def _verdict(result: CheckResult) -> Paragraph:
    """Return the one sentence that says whether the data check passed, failed or could not tell."""
    codes = listed(_deciding_codes(result), most=4)
    if result.outcome == "problem":
        text = f"Data check failed: {codes}."
    elif result.outcome == "unverified":
        text = "The data could not be verified."
    elif result.allowed:
        text = f"Data check passed, apart from what you allowed: {listed(result.allowed, most=4)}."
    else:
        text = "Data check passed."
    return Paragraph(text, _TONES[result.outcome])


def _deciding_codes(result: CheckResult) -> list[str]:
    """Return the finding codes of the loaders with the worst outcome, which is the overall one."""
    codes = []
    for loader in result.loaders:
        if loader.outcome == result.outcome:
            codes += [finding.code for finding in loader.findings]
    return list(dict.fromkeys(codes))


def _advice(result: CheckResult, from_python: bool) -> list[Block]:
    """Return a paragraph that names the option which the user is most likely to want next, if any."""
    if result.outcome == "passed":
        sentence = _advice_on_workers(result)
    elif result.outcome == "unverified":
        sentence = f"To accept that, give {_allowing(UNVERIFIED.code, from_python)}."
    else:
        sentence = _advice_on_problems(result, from_python)
    if not sentence:
        return []
    if result.is_a_script:
        sentence += " It goes before the script's name."
    return [Paragraph(sentence)]


def _advice_on_workers(result: CheckResult) -> str | None:
    """Suggest --workers if the check passed with no workers, or with a count that the user did not choose.

    A bare dataset has no settings of its own, so it is checked with an "example" count.
    """
    first = result.loaders[0]
    if first.settings_from == "example":
        return "To check the count that you train with, give --workers N."
    if any(loader.settings_from == "own" and not _has_workers(loader) for loader in result.loaders):
        return "To see whether workers would be safe, give --workers N."
    return None


def _advice_on_problems(result: CheckResult, from_python: bool) -> str | None:
    """Say how to accept the problems found, or return None unless all can be accepted."""
    codes = _deciding_codes(result)
    if not codes or not all(table.kind_named(code).may_be_allowed for code in codes):
        return None
    return f"If that is what you intend, give {_allowing(','.join(codes), from_python)}."


def _allowing(codes: str, from_python: bool) -> str:
    """Return the option that accepts these finding codes, as Python or the command line spells it."""
    if from_python:
        return f'allow="{codes}"'
    return f"--allow {codes}"
