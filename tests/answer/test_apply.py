"""`apply`: each edited script is run, to see what its loader really gets."""

import ast
import codecs
import os
import re
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from edited_scripts import ANSWERS, CALLS, HEAD, enter_empty_project, write
from helpers import FIXTURES, contents, linux_only
from hypothesis import given, settings
from hypothesis import strategies as st
from script_results import FOUR, as_a_script, names_of, result_for

from loadertune import LoadertuneError
from loadertune.answer.apply.call import Call
from loadertune.answer.apply.change import change_for
from loadertune.answer.apply.source_file import SourceFile
from loadertune.report import files
from loadertune.results import Ban, Finding, SampleCode, Settings, Shortcut
from loadertune.trial.internals import settings_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    return enter_empty_project(tmp_path, monkeypatch)


def applied(result):
    """Writes a result's change and returns it, after checking that a second `apply` would change nothing."""
    change = change_for(result, Path.cwd())
    files.write_together(change.files)
    assert not change_for(result, Path.cwd()).files
    return change


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_edited_call_builds_the_answer_and_keeps_the_rest(call, answer, monkeypatch):
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda count: None)
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none=False: "fork")
    write(call)
    before = names_of()["loader"]
    applied(result_for(answer))
    names = names_of()
    after = names["loader"]
    assert settings_of(after) == answer.but(remedies=(), pin_memory=before.pin_memory)
    assert type(after).__name__ == type(before).__name__
    assert after.batch_size == before.batch_size
    assert len(after) == len(before)
    assert (type(after.dataset).__name__ == "Threaded") == bool(answer.remedies)
    assert after.timeout == (before.timeout if answer.num_workers else 0)
    assert (after.worker_init_fn is not None) == bool(answer.remedies or before.worker_init_fn)
    if before.worker_init_fn:
        after.worker_init_fn(7)
        assert names["calls"] == [7]
    assert Path("train.py").read_bytes().count(b"#") == call.count("#")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(a)", "f(a, n=1, m=2)"),
        ("f(a, n=(0),)", "f(a, n=(1), m=2,)"),
        ("f(\n\ta,  # )\n)", "f(\n\ta,  # )\n\tn=1,\n\tm=2,\n)"),
        ("f(\r\n  (a)  # ,\r\n)", "f(\r\n  (a),  # ,\r\n  n=1,\r\n  m=2\r\n)"),
        ("f('é😀', n=g(  # why\n  0))", "f('é😀', n=1  # why\n, m=2)"),
        (f"f({'a' * 80})", f"f({'a' * 80},\n  n=1,\n  m=2)"),
        ("f(**kw)", 'f(**{**kw, "n": 1, "m": 2})'),
    ],
)
def test_new_arguments_follow_the_layout(before, after):
    file = SourceFile(before.encode())
    Call(file, file.tree.body[0].value, (), "").give({"n": "1", "m": "2"})
    assert file.edited().decode() == after


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.sampled_from(["x=1", "n=(0)", "s='#)é'", "y=[1,\n2]", "**{'z': 1}", "**({} if 1 else {})"]),
        unique=True,
    ),
    st.lists(
        st.sampled_from(["", " ", "\n  ", "  # ),\n\t", "\r\n", "\\\n", "\f"]), min_size=14, max_size=14
    ),
    st.booleans(),
)
def test_any_layout_gets_its_arguments_once(arguments, gaps, has_a_comma):
    parts = [f"{gaps.pop()}{argument}{gaps.pop()}" for argument in ("0", *arguments)]
    inside = ",".join(parts)
    if has_a_comma:
        inside += ","
    text = f"dict_of({inside})".encode()
    edits = [text]
    for _ in range(2):
        file = SourceFile(edits[-1])
        call = Call(file, file.tree.body[0].value, (), "")
        if not call.is_readable:
            return
        call.give({"n": "1", "m": "2"})
        edits.append(file.edited())
    before, after = (eval(code, {"dict_of": lambda _, **given: given}) for code in edits[:2])
    assert after == before | {"n": 1, "m": 2}
    assert edits[2] == edits[1]
    assert edits[1].count(b"#") == text.count(b"#")


@pytest.mark.parametrize(
    ("start", "encoding", "end"),
    [(codecs.BOM_UTF8, "utf-8", "\r\n"), (b"# coding: latin-1\n", "latin-1", "\n"), (b"", "utf-8", "\r")],
)
def test_encoding_line_ends_and_mode_are_kept(start, encoding, end):
    def saved(imports, more):
        lines = (
            HEAD.replace("rows, calls", f"{imports}rows, calls") + f"é = 'ü'; loader = DL(rows{more})  # ñ"
        )
        return start + lines.replace("\n", end).encode(encoding)

    Path("train.py").write_bytes(saved("", ""))
    os.chmod("train.py", 0o750)
    mode = os.stat("train.py").st_mode
    applied(result_for(Settings(2, "forkserver", remedies=("preload",))))
    more = ', num_workers=2, multiprocessing_context="forkserver"'
    statement = "import loader_settings  # noqa: F401"
    imports = (
        f"\ntry:\n    from . {statement}\n"
        "except (ImportError, ImportWarning):\n"
        "    import os\n    import sys\n\n"
        f"    sys.path.append(os.path.dirname(os.path.abspath(__file__)))\n    {statement}\n"
    )
    assert Path("train.py").read_bytes() == saved(imports, more)
    assert os.stat("train.py").st_mode == mode


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_file_of_a_package_still_runs_by_its_path(end):
    Path("pkg").mkdir()
    body = "def make(): return DL(rows)\nif __name__ == '__main__': loader = make()\n"
    Path("pkg/loading.py").write_bytes((HEAD + body).replace("\n", end).encode())
    write("from pkg.loading import make\nloader = make()")
    applied(result_for(ANSWERS["code"]))
    with as_a_script("loading.py"):
        sys.path.insert(0, os.path.abspath("pkg"))
        alone = runpy.run_path("pkg/loading.py", run_name="__main__")
    assert names_of()["loader"].num_workers == 3
    assert alone["loader"].num_workers == 3
    assert set(re.findall(b"\r?\n", Path("pkg/loading.py").read_bytes())) == {end.encode()}


def test_a_setting_that_the_edit_overrides_is_named():
    write("loader = DL(rows, num_workers=args.workers)\nval = DL(rows, 2, num_workers=1)")
    assert applied(result_for(FOUR, FOUR)).remarks == (
        "train.py:8: `args.workers` no longer sets the worker count.",
    )


def test_a_module_of_the_users_with_our_name_is_left_alone():
    write(CALLS["bare"])
    Path("loader_settings.py").write_text("mine = 1\n")
    change = applied(result_for(ANSWERS["code"]))
    assert [path.name for path in change.files] == ["loader_settings_2.py", "train.py"]


def with_a_flag(answer):
    """Writes a script whose worker count comes from a flag, and returns a result that recommends `-j 4`."""
    write("loader = DL(rows, num_workers=args.workers)")
    return replace(result_for(answer), shortcut=Shortcut(("-j", "4"), Settings(4, "fork"), 4.0))


def test_a_flag_stays_alive_and_works_with_any_count():
    change = applied(with_a_flag(FOUR))
    assert change.arguments == ("-j", "4")
    assert settings_of(names_of("train.py", "4")["loader"]) == FOUR
    assert settings_of(names_of("train.py", "0")["loader"]) == Settings()


def test_a_flag_that_is_the_whole_answer_needs_no_edit():
    change = applied(with_a_flag(Settings(4, "fork")))
    assert change.files == {}
    assert change.arguments == ("-j", "4")


def test_a_fault_is_not_left_to_a_flag_that_may_be_forgotten():
    fault = Finding("samples-differ", "", "problem", bans=(Ban(0, 0),))
    change = applied(replace(with_a_flag(FOUR), findings=(fault,)))
    assert change.arguments == ()
    assert settings_of(names_of()["loader"]) == FOUR


def test_pinning_is_edited_only_where_it_was_measured():
    write("loader = DL(rows, pin_memory=True)")
    applied(result_for(FOUR, accelerator="cuda"))
    assert not names_of()["loader"].pin_memory


def at(result, **changes):
    """Returns the result with other values in the fields of its call's site."""
    site = replace(result.workload.site, **changes)
    return replace(result, workload=result.workload.but(site=site))


@pytest.mark.parametrize("changed", ["train.py", "sets.py"])
def test_an_earlier_releases_result_is_refused_once_any_of_its_files_has_changed(changed):
    Path("sets.py").write_text("class Rows(list): pass\n")
    write("import sets\nloader = DL(sets.Rows(rows))")
    result = at(result_for(FOUR), checked=None, set_up="")
    assert change_for(result, Path.cwd()).files
    Path(changed).write_bytes(Path(changed).read_bytes() + b"rate = 2\n")
    with pytest.raises(LoadertuneError, match=f"{changed} has changed.*Tune again"):
        change_for(result, Path.cwd())


def test_what_an_editor_trims_is_no_change():
    write(f"\n  \n{CALLS['bare']}  \n")
    result = result_for(FOUR)
    write(CALLS["bare"])
    applied(result)
    assert settings_of(names_of()["loader"]) == FOUR


@linux_only
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("../outside.py", "is outside"),
        ("out/outside.py", "is outside"),
        ("link.py", "is a link"),
        ("venv/site-packages/a.py", "installed package"),
        ("train.sh", "not a .py file"),
        ("fixed.py", "read-only"),
        ("/dev/zero", "There is no"),
        ("a\0.py", "There is no"),
    ],
)
def test_a_strangers_result_cannot_name_another_file(name, why, folder):
    write(CALLS["bare"])
    result = result_for(ANSWERS["code"])
    Path("venv/site-packages").mkdir(parents=True)
    for copy in ("../outside.py", "venv/site-packages/a.py", "train.sh", "fixed.py"):
        shutil.copy("train.py", copy)
    os.symlink("train.py", "link.py")
    os.symlink("..", "out")
    os.chmod("fixed.py", 0o444)
    _, digest = result.workload.site.sources[0]
    with pytest.raises(LoadertuneError, match=why):
        change_for(at(result, place=f"{name}:8", sources=((name, digest),)), folder)


def test_no_text_of_a_result_reaches_the_code(folder):
    write(CALLS["hidden init"])
    result = at(result_for(ANSWERS["code"], worker_init="os:abort"), builds_others=True)
    change = change_for(at(result, prefix="abort", set_up=""), folder)
    assert not any(b"abort" in text for text in change.files.values())
    with pytest.raises(LoadertuneError, match="damaged"):
        change_for(at(result, dataset='"]+abort()+["', checked=None), folder)
    hostile = SampleCode(makeups=(('"}]+abort()+[{"',),))
    module = change_for(at(result, checked=hostile, set_up=""), folder).files[folder / "loader_settings.py"]
    assert "abort" not in [getattr(node, "id", "") for node in ast.walk(ast.parse(module))]
    with pytest.raises(LoadertuneError, match="has changed"):
        change_for(at(result, sources=(("train.py", ""),)), folder)


def test_a_failed_write_changes_no_file(folder):
    Path("a.py").write_text("old")
    with pytest.raises(LoadertuneError, match="Could not save"):
        files.write_together({folder / "a.py": b"new", folder / "gone" / "b.py": b"new"})
    assert contents(folder) == {folder / "a.py": b"old"}


def test_a_result_that_names_no_call_says_what_to_do(folder):
    write(CALLS["bare"])
    with pytest.raises(LoadertuneError, match="tune again"):
        change_for(at(result_for(FOUR), fingerprint="", sources=()), folder)
    with pytest.raises(LoadertuneError, match=r"loadertune run train\.py"):
        change_for(files.load(FIXTURES / "result-1.json"), folder)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("alias", ("num_workers", "pin_memory")),
        ("positional", ("num_workers", "pin_memory")),
        ("spread", ("**kw",)),
    ],
)
def test_the_arguments_to_replace_by_hand_are_named(call, arguments):
    write(CALLS[call])
    assert result_for(FOUR).workload.site.arguments == arguments
