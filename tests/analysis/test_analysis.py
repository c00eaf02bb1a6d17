"""Tests what the analysis says a function reads, writes and calls, and how it evaluates expressions."""

import ast
import types

import pytest

from loadertune.analysis import source
from loadertune.analysis.effects import effects_of, lasting_changes, names_in
from loadertune.analysis.evaluate import Evaluator, Unknown

TEXT = """\
import os, random
SEEN, TOTAL = [], 0
def read(self, row):
    global TOTAL
    self.count += 1
    self.inner.last = self.config["size"]
    TOTAL = helper(row)
    SEEN.append(row)
    buffer = self.scratch
    buffer[:] = 0
    row.sort()
    random.seed(os.remove(row))
    from . import decoding
    return [self.transform(part) for part in row]
def outer():
    calls = 0
    def inner():
        nonlocal calls
        calls += 1
    return inner
def loops():
    for epoch in range(3):
        while True:
            for row in []:
                break
    else:
        pass
"""


def compiled(filename):
    """Runs `TEXT` as if it came from this file, and returns its globals as attributes."""
    module = {}
    exec(compile(TEXT, filename, "exec"), module)
    return types.SimpleNamespace(**module)


@pytest.fixture
def with_source(tmp_path):
    """The module of `TEXT`, compiled from a real file."""
    (tmp_path / "data.py").write_text(TEXT)
    return compiled(str(tmp_path / "data.py"))


@pytest.fixture(params=["with source", "without source"])
def module(request, with_source):
    """The module of `TEXT`, once from a real file and once as if from a notebook's cell."""
    if request.param == "with source":
        return with_source
    return compiled("<cell>")


def described(effects):
    """Returns the scope, owner, name and line of each effect."""
    return {(effect.scope, effect.owner, effect.name, effect.line) for effect in effects}


def test_assignments_have_their_owners_and_lines(module):
    assert described(effects_of(module.read).assignments) == {
        ("attribute", "self", "count", 5),
        ("attribute", "self.inner", "last", 6),
        ("global", "", "TOTAL", 7),
    }


def test_reads_include_imports_and_comprehensions(module):
    assert described(effects_of(module.read).reads) >= {
        ("global", "", "helper", 7),
        ("attribute", "random", "seed", 12),
        ("import", "", "decoding", 13),
        ("attribute", "self", "transform", 14),
    }


def test_a_read_knows_its_constant_key(module):
    reads = effects_of(module.read).reads
    keys = [read.key for read in reads if read.name == "config"]
    assert keys == ["size"]


def test_the_same_code_in_two_files_names_each_file(with_source, tmp_path):
    assert effects_of(compiled("<cell>").read).writes[0].file == "<cell>"
    assert effects_of(with_source.read).writes[0].file == str(tmp_path / "data.py")


def test_only_a_variable_from_outside_the_function_is_a_closure_write(module):
    assert described(effects_of(module.outer()).writes) == {("closure", "", "calls", 19)}
    assert effects_of(module.outer).writes == []


def test_lasting_changes_leave_out_arguments_and_modules(with_source):
    changes = lasting_changes(with_source.read, is_a_method=True)
    assert described(changes) == {("global", "", "SEEN", 8), ("attribute", "self", "scratch", 10)}


def test_a_call_of_a_mutator_is_found_without_source():
    changes = lasting_changes(compiled("<cell>").read, is_a_method=True)
    assert described(changes) == {("global", "", "SEEN", 8)}


def test_calls_are_exact_with_source(with_source):
    called = names_in(effects_of(with_source.read).calls, "attribute", "global")
    assert called == {"helper", "append", "sort", "seed", "remove", "transform"}


def test_no_call_is_missed_without_source():
    called = names_in(effects_of(compiled("<cell>").read).calls, "attribute", "global")
    assert called >= {"helper", "append", "sort", "seed", "remove", "transform"}


def test_loops_are_found_innermost_first(with_source):
    loops = source.loops_around(with_source.loops.__code__, 25)
    assert [source.header_of(loop) for loop in loops] == [
        "for row in []",
        "while True",
        "for epoch in range(3)",
    ]
    assert [source.never_ends(loop) for loop in loops] == [False, True, False]


def test_the_else_of_a_loop_is_outside_it(with_source):
    assert source.loops_around(with_source.loops.__code__, 27) == []


def test_a_file_that_does_not_parse_is_empty(tmp_path):
    (tmp_path / "broken.py").write_text("def (")
    assert source.tree_of(str(tmp_path / "broken.py")).body == []


def expression(text):
    return ast.parse(text, mode="eval").body


VARIABLES = {"args": types.SimpleNamespace(epochs=3), "config": {"mode": "a"}, "train": pytest.fail}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("tqdm(range(1, args.epochs + 1))", range(1, 4)),
        ("range(args.epochs, 0, -1)", range(3, 0, -1)),
        ("config['mode'] in ('a', 'b')", True),
    ],
)
def test_an_expression_has_its_value(text, value):
    assert Evaluator(VARIABLES).value_of(expression(text)) == value


@pytest.mark.parametrize("text", ["train()", "missing", "args.missing", "1 // 0"])
def test_a_call_of_the_scripts_function_or_an_expression_that_raises_is_unknown(text):
    with pytest.raises(Unknown):
        Evaluator(VARIABLES).value_of(expression(text))
