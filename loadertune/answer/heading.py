"""Writes the comment at the top of an answer, which tells a reviewer where the answer came from.

The comment gives the versions, the machine, the command and the speed. It ends up in the user's repository,
so it has no date, host name, credential or home folder. Its text comes from a result file, which may be a
stranger's. Line breaks and other unusual characters are therefore escaped, so that the text cannot end the
comment and run as code.
"""

import re
import shlex
import textwrap
from collections.abc import Sequence

from loadertune.answer.set_up import WIDTH
from loadertune.privacy import HIDDEN, scrub, without_private_folders
from loadertune.results import Gain, Result, Settings
from loadertune.units import counted, format_bytes, format_number, listed

_PLATFORM_NAMES = {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}
_LONGEST_SENTENCE = 300
_ELLIPSIS = "..."  # This ends a sentence that was cut short.
# A ratio below this needs two decimals to say anything.
_SMALL_RATIO = 1.2
# Python takes a match in one of a file's first two lines as the declaration of the file's encoding.
_ENCODING_DECLARATION = re.compile("coding(?=[:=])")
_LINES_THAT_MAY_DECLARE_AN_ENCODING = 2


def heading_of(result: Result, left_out: Sequence[str] = ()) -> str:
    """Returns the comment above the printed code, which says how it was tuned, and then a blank line.

    `left_out` names the remedies (pieces of extra code) that were timed, but are not in the printed code.
    """
    return _as_a_comment(_sentences_about(result, result.recommendation.settings, left_out))


def heading_of_several(chosen: Sequence[tuple[Settings, Result]]) -> str:
    """Returns the comment for a snippet that takes each platform's settings from a result of its own."""
    sentences: list[str] = []
    for settings, result in chosen:
        if sentences:
            sentences.append("")
        sentences += _sentences_about(result, settings, left_out=())
    return _as_a_comment(sentences)


def without_heading(source: str) -> list[str]:
    """Returns the lines of a module, from the first that is neither a comment nor blank.

    Two generated modules can then be compared, or measured, without the comment on where each came from.
    """
    lines = source.splitlines()
    while lines and (not lines[0] or lines[0].startswith("#")):
        del lines[0]
    return lines


def _sentences_about(result: Result, printed: Settings, left_out: Sequence[str]) -> list[str]:
    """Returns the lines of the comment above the printed code: versions, machine, command and speed.

    `printed` is the settings in that code, and `left_out` names any extra code that was timed but is not in
    it.
    """
    machine = result.machine
    versions = (
        f"Tuned by loadertune {result.version}, with torch {machine.torch} and Python {machine.python}."
    )
    speed = _speed_of(result)
    if printed != result.recommendation.settings:
        speed = "not given, since these are not this machine's best settings"
    elif left_out:
        speed += f", with {listed(left_out)}, which this code leaves out"
    if result.interrupted:
        speed += ". The tuning was interrupted"
    return [
        versions,
        f"Machine: {_machine_of(result)}.",
        f"Command: {_command_of(result)}",
        f"Speed: {speed}.",
    ]


def _machine_of(result: Result) -> str:
    """Describes the machine and the ranks, as in "Linux x86_64, 8 cores, 31 GB, no GPU used; 1 rank"."""
    machine = result.machine
    system = f"{_platform_name(machine.platform)} {machine.processor}"
    if machine.like:
        system += f" emulating {_platform_name(machine.rules_of)}"
    cores = "1 core" if machine.cpus == 1 else f"{machine.cpus:g} cores"
    device = machine.device or machine.accelerator or "no GPU used"
    ranks = counted(result.workload.ranks, "rank")
    if len(result.nodes) > 1:
        ranks += f" on {len(result.nodes)} machines"
    return f"{system}, {cores}, {format_bytes(machine.memory_total)}, {device}; {ranks}"


def _platform_name(platform: str) -> str:
    return _PLATFORM_NAMES.get(platform, platform)


def _command_of(result: Result) -> str:
    """Returns the command line or the Python call that made this result, without private text.

    It goes into a comment in the user's repository. A script's own arguments are not saved, so they show as
    dots.
    """
    workload = result.workload
    options = [_as_typed(word) for word in result.options]
    if workload.site is not None:
        return " ".join(["loadertune run", *options, _script_as_typed(workload.target)])
    if ":" in workload.target:
        return " ".join(["loadertune", _as_typed(workload.target), *options])
    # Only a live object, which Python code gives to `tune`, has a name without a colon.
    call = f"loadertune.tune({workload.target})"
    if options:
        call += f", as with {' '.join(options)}"
    return call


def _script_as_typed(target: str) -> str:
    """Returns a saved target such as "my train.py ..." with the script's name quoted for a shell.

    The dots stand for the script's private arguments, so they stay outside the quotes.
    """
    script, _, last_word = target.rpartition(" ")
    if script and last_word == HIDDEN:
        return f"{_as_typed(script)} {HIDDEN}"
    return _as_typed(target)


def _as_typed(word: str) -> str:
    """Returns one word of a command line, without what is private, and quoted for a shell."""
    public = without_private_folders(scrub(word, secrets=[]))
    if "'" in public and not re.search(r'["$`\\!]', public):
        return f'"{public}"'  # This is easier to read than what shlex makes of a single quote.
    return shlex.quote(public)


def _speed_of(result: Result) -> str:
    """Returns a phrase on how much faster the answer is than the earlier settings, and how that is known."""
    changed = []
    for loader in result.loaders:
        if loader.recommendation.settings != loader.baseline.settings:
            changed.append(loader)
    earlier = "the earlier settings" if result.workload.own_settings else "PyTorch's defaults"
    if not changed:
        return f"unchanged, since the answer keeps {earlier}"

    # A script's figure is that of its whole run, as on the screen.
    gain = result.whole_run.gain if result.whole_run else result.gain
    if gain is None:
        return f"not compared with {earlier}"
    ratio = f"{gain.ratio:.2f}" if gain.ratio < _SMALL_RATIO else format_number(gain.ratio)
    return f"{ratio}x that of {earlier}, {_basis_of(gain, changed)}"


def _basis_of(gain: Gain, changed: list[Result]) -> str:
    """Returns the words that say how a speed-up is known: predicted, projected or measured.

    It is "predicted" unless both the old and the new settings of each changed loader were timed. For a script
    (which has a `site`), it is "measured" only if it was timed in the script's own training loop.
    """
    for loader in changed:
        for choice in (loader.baseline, loader.recommendation):
            estimate = loader.estimate_of(choice.settings)
            if estimate is None or estimate.predicted:
                return "predicted"
    if gain.real_steps:
        return "measured on the script's own steps"
    if changed[0].workload.site is not None:
        return "projected from trials"
    return "measured"


def _as_a_comment(sentences: list[str]) -> str:
    """Returns the sentences as lines of a comment in ASCII. An empty sentence separates paragraphs.

    The text may come from a stranger's result file, so it is escaped and can neither end the comment nor
    declare the file's encoding.
    """
    lines = []
    for sentence in sentences:
        escaped = re.sub("[^ -~]", lambda found: ascii(found[0])[1:-1], sentence)
        escaped = escaped.replace("<", r"\x3c")  # Snippets get pasted into pages that render HTML.
        if len(escaped) > _LONGEST_SENTENCE:
            escaped = escaped[:_LONGEST_SENTENCE] + _ELLIPSIS
        wrapped = textwrap.wrap(
            escaped, WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
        )
        lines += wrapped or ["#"]
    for index in range(_LINES_THAT_MAY_DECLARE_AN_ENCODING):
        lines[index] = _ENCODING_DECLARATION.sub("coding ", lines[index])
    return "\n".join(lines) + "\n\n"
