"""One self-contained HTML page. All text passes through `_tag`, which escapes it."""

import base64
import hashlib
import html
import importlib.util
import re
import secrets
from collections.abc import Iterable, Sequence
from importlib import resources

from loadertune.errors import LoadertuneError
from loadertune.model.units import printable
from loadertune.report import next_steps, verdict, wording
from loadertune.report.comparison import Comparison, probe_of
from loadertune.results import CONTEXTS, Estimate, Finding, Result

_SCRIPT = """
document.querySelector("button").onclick = async ({target}) => {
  const code = document.getElementById("snippet");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
};
"""


def check_can_draw() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise LoadertuneError(
            "--html draws with matplotlib, which is not installed. Run: pip install matplotlib"
        )


def of_result(result: Result, saved: str = "RESULT.json") -> str:
    from loadertune.report import plots

    rows = [(wording.label(estimate, result), estimate) for estimate in wording.worth_comparing(result)]
    lead, findings = verdict.verdict_of(result), wording.by_urgency(result)
    leading = [f for f in findings if f.level == "problem" or f.rules_out(result.baseline.settings)]
    commands = "\n".join(f"{command}  # {why.lower()}" for why, command in next_steps.commands(result, saved))
    body = [
        _tag("h1", result.workload.target),
        _tag("p", wording.machine_line(result.machine), "dim"),
        _tag("p", str(lead), "verdict"),
        *_paragraphs(wording.waiting(result), *verdict.of_other_loaders(result)),
        *(_finding(finding) for finding in leading if finding != lead.quotes),
        *_paragraphs(next_steps.shortcut(result)),
        *[_tag("pre", commands)] * bool(commands),
        *_paragraphs(*next_steps.where_to_paste(result)),
        _snippet(result.recommendation.snippet),
    ]
    if rows:
        by_workers = plots.run_time_by_workers(result, "workers")
        body.append(_settings_table(rows, "figures"))
        body.append(_figures([("Run time against workers", by_workers), *_bars(rows)]))
    if result.nodes:
        body.append(_table(["Node", *wording.NODE_COLUMNS], wording.node_rows(result), "figures"))
    if others := [finding for finding in findings if finding not in leading and finding != lead.quotes]:
        body += [_tag("h2", "Findings"), *map(_finding, others)]
    if sizing := wording.sizing(result):
        steps, workers = zip(*sizing, strict=True)
        enough = [("these workers are enough", workers)]
        body.append(_table(["For a step of at least", *steps], enough, "figures"))
    body += _paragraphs(wording.probes(result))
    body.append(_tag("p", f"{wording.assumptions(result)} {wording.method(result)}", "dim"))
    return _page(result.workload.target, body)


def for_notebook(result: Result) -> str:
    """A fragment, with no style or script of its own."""
    rows = [(wording.label(e, result), e) for e in wording.worth_comparing(result)]
    body = [f"<b>{_tag('p', str(verdict.verdict_of(result)))}</b>", _settings_table(rows)]
    if importlib.util.find_spec("matplotlib") is None:
        body.append(_tag("p", "For a plot, install matplotlib."))
    elif rows:
        from loadertune.report import plots

        body.append(plots.run_time_by_workers(result, secrets.token_hex(4)))  # ids must differ between cells
    body += map(_finding, result.findings)
    body += [_tag("p", f"{wording.assumptions(result)} {wording.method(result)}")]
    body += [_tag("pre", result.recommendation.snippet)]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def _paragraphs(*texts: str | None) -> list[str]:
    return [_tag("p", text) for text in texts if text]


def of_comparison(comparison: Comparison) -> str:
    from loadertune.report import plots

    named = list(zip(comparison.names, comparison.results, strict=True))
    rows = []
    for name, result in named:
        shown = name + " (emulated)" * bool(result.machine.like)
        estimates = {"best": result.estimate_of(result.recommendation.settings)}
        estimates |= {f"1 {context} worker": probe_of(result, context) for context in CONTEXTS}
        rows += [(f"{shown}: {what}", estimate) for what, estimate in estimates.items() if estimate]
    curves = [
        (f"{name} ({wording.place(result.machine)})", plots.run_time_by_workers(result, f"workers{number}"))
        for number, (name, result) in enumerate(named)
        if result.estimates
    ]
    title = " against ".join(comparison.names)
    body = [
        _tag("h1", title),
        *(_tag("p", f"Warning: {warning}", "problem") for warning in comparison.warnings),
        *(_tag("p", sentence) for sentence in comparison.explanation),
        _snippet(comparison.snippet),
        _table(["", *comparison.names], comparison.rows),
        _figures([*curves, *_bars(rows)]),
    ]
    for name, result in named:
        body += [
            _tag("h2", f"{name} ({wording.place(result.machine)})"),
            _tag("p", str(verdict.verdict_of(result))),
        ]
        body += map(_finding, result.findings)
    return _page(title, body)


def _bars(rows: list[tuple[str, Estimate]]) -> list[tuple[str, str]]:
    from loadertune.report import plots

    if not rows:
        return []
    parts, memory = plots.stacked_parts(rows, "parts"), plots.memory(rows, "memory")
    return [("Where the time goes", parts), ("Memory", memory)]


def _tag(name: str, text: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    escaped = html.escape(printable(text))
    if name == "p":
        escaped = re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped)
    return f"<{name}{attribute}>{escaped}</{name}>"


def _snippet(snippet: str) -> str:
    title = '<h2>Paste this<button type="button">Copy</button></h2>'
    return f'{title}<pre id="snippet">{html.escape(snippet)}</pre>'


def _finding(finding: Finding) -> str:
    text = _tag("h3", finding.code) + _tag("p", wording.finding_text(finding))
    fix = _tag("pre", finding.fix) if finding.fix else ""
    return f'<div class="{finding.level}">{text}{fix}</div>'


def _table(header: list[str], rows: Iterable[tuple[str, Sequence[str]]], kind: str = "") -> str:
    head = "".join(_tag("th", title) for title in header)
    body = "".join(f"<tr>{_tag('th', name)}{''.join(_tag('td', c) for c in row)}</tr>" for name, row in rows)
    table = f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scroll">{table}</div>'


def _settings_table(rows: list[tuple[str, Estimate]], kind: str = "") -> str:
    return _table(["Settings", *wording.COLUMNS], [(label, wording.figures(e)) for label, e in rows], kind)


def _figures(drawings: list[tuple[str, str]]) -> str:
    figures = "".join(f"<figure>{_tag('figcaption', caption)}{svg}</figure>" for caption, svg in drawings)
    return f'<div class="plots">{figures}</div>'


def _page(title: str, body: list[str]) -> str:
    style = resources.files("loadertune.report").joinpath("page.css").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'"
    head = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        _tag("title", f"loadertune: {title}"),
        f"<style>{style}</style></head><body>",
    ]
    return "\n".join([*head, *body, f"<script>{_SCRIPT}</script></body></html>\n"])
