"""The source shows whether a counter can reach the samples, and who else reads a record."""

import runpy
import textwrap

import pytest

from loadertune.analysis import flow, readers


def functions_of(text, folder):
    """Writes `text` as the body of a class, and returns the code of each method by its name."""
    path = folder / "rows.py"
    path.write_text("class Rows:\n" + textwrap.indent(textwrap.dedent(text), "    "))
    methods = vars(runpy.run_path(str(path))["Rows"])
    functions = {}
    for name, method in methods.items():
        if hasattr(method, "__code__"):
            functions[name] = method.__code__
    return functions


def reaches_samples(body, helper, folder):
    """Returns True if the counter `self.calls` can affect the sample `x` that `__getitem__` returns.

    `body` is the middle of `__getitem__`, and `helper` is the body of a method `helper(self, n=0)`.
    """
    getitem_body = textwrap.indent(f"self.calls += 1\nx = i\n{body}\nreturn x", "    ")
    helper_body = textwrap.indent(helper, "    ")
    text = f"def __getitem__(self, i):\n{getitem_body}\ndef helper(self, n=0):\n{helper_body}"
    functions = functions_of(text, folder)
    code = flow.SampleCode(
        functions=tuple(functions.values()),
        entries=frozenset({functions["__getitem__"]}),
        caches=frozenset({"cache"}),
        handles=frozenset({"file"}),
    )
    return flow.reaches_samples("calls", is_a_variable=False, code=code)


@pytest.mark.parametrize(
    ("body", "helper"),
    [
        ("x = x * self.calls", "pass"),
        ("if self.calls > 999: x = -x", "pass"),
        ("if self.calls > 999: return 0", "pass"),
        ("x = [x]\nx.append(self.calls)", "pass"),
        ("np.random.seed(self.calls)", "pass"),
        ("if self.calls % 9: random.shuffle(x)", "pass"),
        ("if (late := self.calls > 9): pass\nx = late", "pass"),
        ("x = self.helper()", "return self.calls // 10"),
        ("self.helper(self.calls)\nx = self.size", "self.size = n"),
        ("self.helper()\nx = self.size", "if self.calls < 999: return\nself.size = 2"),
        ("if self.calls > 999: self.helper()\nx = self.size", "self.size = 2"),
        ("if self.calls > 999: self.rows.pop()\nx = self.rows[i]", "pass"),
        ("if self.calls > 999: raise StopIteration", "pass"),
        ("x = {}\nself.helper(x)", "n['size'] = self.calls"),
        ("x = [{}]\nself.helper(x)", "for sample in n: sample.update(size=self.calls)"),
        ("x = {'box': [0]}\nbox = x['box']\nbox[0] = self.calls", "pass"),
    ],
)
def test_a_counter_that_can_change_a_sample_is_found(body, helper, tmp_path):
    assert reaches_samples(body, helper, tmp_path)


@pytest.mark.parametrize(
    ("body", "helper"),
    [
        ("pass", "pass"),
        ("if self.calls % 999 == 0: print(self.calls)", "pass"),
        ("if self.calls % 999 == 0: gc.collect()", "pass"),
        ("if self.calls > 999: raise RuntimeError('too many')", "pass"),
        ("self.helper()", "if self.calls % 999: return\nlog.info('%d', self.calls)"),
        ("self.mean = self.seconds / self.calls", "pass"),
        ("if self.calls % 999 == 0: self.cache.clear()\nx = self.cache[i]", "pass"),
        ("if self.calls < 999: self.cache[i] = x\nx = self.cache.get(i)", "pass"),
        ("if self.calls % 999 == 0: self.file = open('a')\nx = self.file.read()", "pass"),
    ],
)
def test_a_counter_that_only_reports_or_tidies_up_reaches_no_sample(body, helper, tmp_path):
    assert not reaches_samples(body, helper, tmp_path)


def test_without_source_a_counter_is_taken_to_reach_the_samples():
    names = {}
    exec("def read(self, i):\n    self.calls += 1", names)
    code = flow.SampleCode((names["read"].__code__,), frozenset())
    assert flow.reaches_samples("calls", False, code)


DATASET = """\
class Rows:
    def __init__(self): self.counts = {}
    def __getitem__(self, i): self.counts[i] = self.counts.get(i, 0) + 1
    def summary(self): return len(self.counts)
"""


def reader_in(script, folder, is_whole=True):
    """Returns the line that reads `Rows.counts`, or None. `script` is added to `main`, from line 7 on."""
    path = folder / "train.py"
    main_body = textwrap.indent(script, "    ")
    path.write_text(f"{DATASET}def main(args, other):\n    rows = Rows()\n{main_body}")
    getitem = runpy.run_path(str(path))["Rows"].__getitem__.__code__
    program = readers.Program([str(path)], (getitem,), is_whole, constructors=frozenset({"Rows"}))
    reader = readers.first_reader(readers.Record("counts", frozenset({"Rows"})), program)
    if reader is None:
        return None
    _, line = reader
    return line


@pytest.mark.parametrize(
    "script", ["print(rows.counts)", "weight = other.dataset.counts[0]", "print(rows.summary())"]
)
def test_the_line_that_reads_a_record_is_found(script, tmp_path):
    assert reader_in(script, tmp_path) == 7


@pytest.mark.parametrize(
    "script",
    [
        "pass",
        "rows.counts.clear()",
        "rows.counts = {}",
        "print(args.counts)",
        "class Meter:\n    def add(self): self.counts = self.counts + 1\nprint(other.counts)",
    ],
)
def test_a_reset_or_another_objects_attribute_is_no_read_of_the_record(script, tmp_path):
    assert reader_in(script, tmp_path) is None


def test_without_the_training_script_a_method_that_reads_the_record_counts(tmp_path):
    assert reader_in("pass", tmp_path, is_whole=False) == 4


def test_only_project_files_that_import_the_module_are_searched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "train.py").write_text("from project.rows import Rows\nRows().counts")
    (tmp_path / "plot.py").write_text("import sys\nrows = sys.counts")
    assert readers.project_files_using("rows", "counts") == [str(tmp_path / "tools" / "train.py")]


@pytest.mark.parametrize(
    ("script", "is_found"),
    [
        ("for epoch in range(3):\n    train(loader)\n    show(loader.dataset[0])", True),
        ("for batch in train_loader:\n    show(train_ds[0])", True),
        ("show(dataset[0])\nfor batch in loader:\n    train(batch)", False),
        ("for index in range(3):\n    show(dataset[index])", False),
    ],
)
def test_only_a_sample_that_is_read_as_training_goes_on_counts(script, is_found, tmp_path):
    path = tmp_path / "train.py"
    path.write_text(script)
    program = readers.Program([str(path)], (), is_whole=True, constructors=frozenset())
    assert (readers.first_sample_read_in_training(program) is not None) == is_found
