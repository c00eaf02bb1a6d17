"""Imports run one way, and a folder says which process runs its code, as docs/architecture.md draws it."""

import ast
import functools
import graphlib
import re

import pytest
from helpers import ROOT

SOURCE = ROOT / "loadertune"
# Any process may import these, and so may any other layer.
BASICS = {
    "analysis": set(),
    "errors": set(),
    "version": set(),
    "libraries": set(),
    "results": set(),
    "units": {"errors"},
    "debug": {"units"},
    "machine": {"errors", "results"},
    "findings": {"results"},
    "options": {"errors", "findings", "results", "target", "units"},
    "target": {"errors", "protocol"},
    "privacy": {"options", "results", "target"},
    "protocol": {"options", "results", "target"},
}
# These are the other layers, with what each may import besides the basics.
LAYERS = {
    "remedies": set(),
    "checks": set(),
    "checks.judging": {"checks", "remedies"},
    "frameworks": {"remedies"},
    "answer": {"frameworks", "remedies"},
    "answer.apply": {"answer", "remedies"},
    "report": {"answer", "frameworks", "remedies"},
    "search": {"answer", "checks.judging", "remedies", "optuna"},
    "trial": {"answer", "checks", "frameworks", "remedies", "torch"},
    "supervisor.processes": {"remedies"},
    "supervisor.processes.ranks": {"checks", "supervisor.processes", "torch"},
    "supervisor": {
        *("answer", "checks", "checks.judging", "remedies", "search"),
        *("supervisor.processes", "supervisor.processes.ranks"),
    },
    "script.files": set(),
    "script.inside": {"answer", "frameworks", "script.files", "trial", "torch"},
    "script": {
        *("answer", "checks.judging", "remedies", "script.files", "search"),
        *("supervisor", "supervisor.processes", "supervisor.processes.ranks"),
    },
    "answer.exec": {"answer", "frameworks", "remedies", "script.inside", "trial", "torch"},
    "answer.watch": {"answer.exec", "frameworks", "report", "search", "script.inside", "trial", "torch"},
    "answer.exec.startup": {"answer.exec", "answer.watch", "trial"},
    "handoff": {"remedies", "report", "supervisor.processes", "trial", "torch"},
    "selfcheck": {"answer", "checks.judging", "remedies", "report", "script.files", "torch"},
    "checkup": {
        *("checks.judging", "script", "script.inside", "search", "trial", "torch"),
        *("supervisor", "supervisor.processes", "supervisor.processes.ranks"),
    },
    "history": {"report"},
    "api": {"answer", "checkup", "history", "report", "supervisor", "trial"},
    "cli": {
        "history",
        *("answer", "answer.apply", "answer.exec", "checkup", "handoff", "report", "script", "selfcheck"),
        *("answer.watch", "script.files", "supervisor", "supervisor.processes", "supervisor.processes.ranks"),
    },
}
# These files belong with their feature, and run beside the user's dataset or inside their script.
RUN_ELSEWHERE = (
    "probe.py",
    "file_guard.py",
    "diverting.py",
    "showing.py",
    "native_writers.py",
    "cache_watcher.py",
)
# The table of findings collects each feature's rows on first use.
EXCEPTIONS = {"findings/table.py": {"checks", "frameworks", "remedies"}}


def layer_of(module):
    """Return the layer of a dotted name. For a name outside loadertune, return its first part."""
    if not module.startswith("loadertune."):
        return module.partition(".")[0]
    inner = module.removeprefix("loadertune.") + "."
    matches = [layer for layer in (*BASICS, *LAYERS) if inner.startswith(f"{layer}.")]
    return max(matches, key=len, default=None)


def module_of(path):
    """Return the dotted name of a source file."""
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


@functools.cache
def source_files():
    """Return the package's files, except printed code, which is never imported, and the two entry points."""
    paths = []
    for path in sorted(SOURCE.rglob("*.py")):
        is_an_entry_point = path.parent == SOURCE and path.name.startswith("__")
        if not is_an_entry_point and not path.name.startswith("printed"):
            paths.append(path)
    return paths


def imported_layers(path):
    """Return the layers that a file imports anywhere in its text. torch and Optuna count as layers."""
    layers = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            layers |= {layer_of(alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            layers |= {layer_of(f"{node.module}.{alias.name}") for alias in node.names}
    return layers & {*BASICS, *LAYERS, "torch", "optuna"}


def allowed_imports(path, layer):
    """Return the layers that a file of this layer may import."""
    allowed = {layer}
    if layer in BASICS:
        allowed |= BASICS[layer]
    else:
        allowed |= LAYERS[layer] | set(BASICS)

    inside_the_package = path.relative_to(SOURCE)
    if path.name in RUN_ELSEWHERE or "probe" in inside_the_package.parts:
        return allowed | {"trial", "script.inside", "torch"}
    return allowed | EXCEPTIONS.get(inside_the_package.as_posix(), set())


@pytest.mark.parametrize("layer", [*BASICS, *LAYERS])
def test_imports_run_one_way(layer):
    for path in source_files():
        if layer_of(module_of(path)) == layer:
            assert imported_layers(path) - allowed_imports(path, layer) == set(), path


def test_every_file_is_in_a_layer():
    for path in source_files():
        assert layer_of(module_of(path)) is not None, path


def test_the_layers_have_no_cycle():
    order = list(graphlib.TopologicalSorter(LAYERS).static_order())  # A cycle would raise.
    assert order.index("search") < order.index("supervisor")
    assert order.index("supervisor") < order.index("cli")


def test_the_search_starts_no_process_and_reads_no_clock():
    forbidden_import = re.compile(r"^\s*(import|from) (time|subprocess|multiprocessing|psutil)\b", re.M)
    for path in (SOURCE / "search").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert not forbidden_import.search(text), path


@pytest.mark.parametrize(
    ("home", "words"),
    [
        ("checks/worker_leak", r"(?i)worker.?leak"),
        ("remedies/sample_cache", r"(?i)sample.?cache|cached.bytes|against_cache|caches_reads"),
        (
            "frameworks/transformers.py",
            r"TrainingArguments|\bTrainer\(|import Trainer|\btransformers\b|[\"']dataloader_",
        ),
    ],
)
def test_a_feature_has_at_most_two_lines_outside_its_home(home, words):
    outside = []
    for path in SOURCE.rglob("*.py"):
        if not path.is_relative_to(SOURCE / home):
            lines = path.read_text(encoding="utf-8").splitlines()
            outside += [line for line in lines if re.search(words, line)]
    assert len(outside) <= 2, outside


def test_every_path_that_the_architecture_page_names_exists():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+/(?:\w+\.(?:py|md))?)`", page)
    assert len(paths) > 30
    for path in paths:
        if "NAME" in path:
            continue  # This stands for a folder that the reader is told how to add.
        assert any((base / path).exists() for base in (SOURCE, ROOT)), path
