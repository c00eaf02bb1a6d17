"""Data flows one way through the packages, as docs/architecture.md draws it."""

import ast
import graphlib
import re

import pytest
from helpers import ROOT

SOURCE = ROOT / "loadertune"
EVERYWHERE = {"model", "errors", "version"}
MAY_IMPORT = {
    "model": set(),
    "system": set(),
    "diagnose": set(),
    "report": set(),
    "search": {"diagnose", "optuna"},
    "host": {"system", "torch"},
    "runner": {"system"},
    "ranks": {"runner", "diagnose", "torch"},
    "tuning": {"system", "runner", "ranks", "diagnose", "search"},
    "handoff": {"system", "host", "runner", "report", "torch"},
    "api": {"host", "tuning", "report"},
    "cli": {"system", "ranks", "tuning", "handoff", "report"},
}


def files_of(package):
    return [*(SOURCE / package).rglob("*.py"), *SOURCE.glob(f"{package}.py")]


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


def test_the_rules_cover_every_package_and_have_no_cycle():
    present = {path.stem for path in SOURCE.iterdir() if not path.name.startswith(("_", "py.typed"))}
    assert present == set(MAY_IMPORT) | EVERYWHERE
    assert next(graphlib.TopologicalSorter(MAY_IMPORT).static_order()) != "cli"  # a cycle would raise


def test_every_finding_is_in_the_manual():
    text = "".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    found = set(re.findall(r'(?:Finding|_problem)\(\s*"([a-z-]+)"', text))
    manual = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    assert len(found) > 20
    assert {code for code in found if f"`{code}`" not in manual} == set()
