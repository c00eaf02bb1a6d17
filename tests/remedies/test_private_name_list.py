"""No private name of a library gets into printed code without a test that takes the name away."""

import ast

from helpers import ROOT

# Each private name of a library that printed code uses, and the test that takes it away.
REMOVAL_TESTS = {
    "_new_shared": "test_a_worker_hands_over_in_the_plain_way",
    "_utils": "test_batched_indexing_reads_single_samples",
    "_forkserver": "test_preload_does_nothing",
    "_preload_modules": "test_preload_does_nothing",
    "_forward_hooks": "test_a_hook_still_runs_when_torch_keeps_hooks_elsewhere",
    "_forward_pre_hooks": "test_a_hook_still_runs_when_torch_keeps_hooks_elsewhere",
}

# These are only in lists of what a cache may overlook. If one is renamed, the cache is more cautious.
ONLY_OVERLOOKED = {"_abc_", "_key2func", "_thread"}


def names_in(tree):
    """Yields each attribute, imported name and one-word string, and whether the code itself defines it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
            yield node.attr, is_on_self
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, True
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg, True  # A wrapper's own attributes are given as keywords.
        elif isinstance(node, ast.alias | ast.ImportFrom):
            dotted = getattr(node, "module", None) or getattr(node, "name", "")
            for name in dotted.split("."):
                yield name, False
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            for name in node.value.split("."):
                yield name, False


def private_names_of_libraries():
    """Returns the names with one leading underscore that printed code uses, but does not define."""
    used = set()
    own = {"_source_when_opened"}  # The decoders' cache puts this on an image.
    for path in (ROOT / "loadertune").rglob("printed*.py"):
        for name, is_own in names_in(ast.parse(path.read_text(encoding="utf-8"))):
            if name.startswith("_") and name[1:2].isalpha():
                used.add(name)
            if is_own:
                own.add(name)
    return used - own


def test_each_private_name_of_a_library_has_a_removal_test():
    assert private_names_of_libraries() - ONLY_OVERLOOKED == set(REMOVAL_TESTS)
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert [test for test in REMOVAL_TESTS.values() if f"def {test}(" not in tests] == []
