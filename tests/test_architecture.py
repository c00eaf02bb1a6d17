"""Data flows one way through the packages, as docs/architecture.md draws it."""

import ast
import graphlib
import subprocess
import sys

import pytest
from helpers import ROOT

SOURCE = ROOT / "loadertune"
EVERYWHERE = {"results", "model", "errors", "version", "debug", "findings", "analysis"}
MAY_IMPORT = {
    "system": set(),
    "remedies": set(),
    "frameworks": set(),
    "checks": {"system"},
    "answer": {"remedies", "frameworks"},
    "snippet": {"remedies", "answer"},
    "diagnose": {"remedies", "checks"},
    "report": {"answer", "remedies", "snippet"},
    "search": {"remedies", "snippet", "diagnose", "optuna"},
    "execution": {"system", "remedies", "checks", "frameworks", "torch"},
    "tuning": {"answer", "system", "remedies", "checks", "snippet", "execution", "diagnose", "search"},
    "script": {
        "answer",
        "system",
        "remedies",
        "snippet",
        "frameworks",
        "execution",
        "search",
        "tuning",
        "torch",
    },
    "handoff": {"system", "remedies", "execution", "report", "torch"},
    "selfcheck": {"report", "torch"},
    "api": {"snippet", "execution", "tuning", "report"},
    "cli": {"answer", "system", "snippet", "execution", "tuning", "script", "handoff", "report", "selfcheck"},
}


def files_of(package):
    """Leaves out printed code, which is only read, and probes, which only a trial process imports."""
    paths = *(SOURCE / package).rglob("*.py"), *SOURCE.glob(f"{package}.py")
    return [path for path in paths if not path.name.startswith(("printed", "probe.py"))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    names = {name for path in files_of(package) for name in imports_of(path)}
    ours = {name.split(".")[1] for name in names if name.startswith("loadertune.")}
    heavy = {name.split(".")[0] for name in names} & {"torch", "optuna"}
    assert (ours | heavy) - EVERYWHERE - {package} <= MAY_IMPORT[package]


@pytest.mark.parametrize(
    ("package", "allowed"), [("results", set()), ("model", {"results", "errors", "findings"})]
)
def test_saved_classes_know_nothing_of_the_rest(package, allowed):
    names = {name for path in files_of(package) for name in imports_of(path)}
    assert {name.split(".")[1] for name in names if name.startswith("loadertune.")} <= allowed | {package}


def test_help_and_show_need_neither_torch_nor_optuna():
    code = "import sys, loadertune.cli; print({'torch', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_rules_cover_every_package_and_have_no_cycle():
    present = {path.stem for path in SOURCE.iterdir() if not path.name.startswith(("_", "py.typed"))}
    assert present == set(MAY_IMPORT) | EVERYWHERE
    assert next(graphlib.TopologicalSorter(MAY_IMPORT).static_order()) != "cli"  # a cycle would raise
