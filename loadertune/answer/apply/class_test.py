"""Gives a call its keywords under a test of the dataset's class, with no module beside the file.

This suits a call whose possible datasets differ in their class. The edit is four lines above the call:

    # The dataset may also be a FakeData, which was not checked.
    loader_kwargs = {"num_workers": args.workers}
    if type(dataset) is ImageFolder:
        loader_kwargs = {"num_workers": 8, "persistent_workers": True}
    loader = DataLoader(dataset, **loader_kwargs)
"""

import ast
import textwrap
from dataclasses import dataclass

from loadertune.analysis.program import root_name_of
from loadertune.answer.apply.call import Call
from loadertune.answer.apply.source_file import USUAL_WIDTH
from loadertune.answer.calls import CallAnswer
from loadertune.answer.keywords import literal
from loadertune.answer.reach import guard
from loadertune.answer.reach.alternatives import Alternative
from loadertune.answer.set_up import WIDTH


@dataclass(frozen=True)
class ClassTest:
    """An `if` on the dataset's class, above a DataLoader call, that gives only checked data the keywords."""

    answer: CallAnswer
    call: Call
    statement: ast.stmt  # This has the call, and the test goes above it.
    condition: str
    # If an earlier `apply` has written this test, this is its dict of tuned keywords.
    earlier: ast.Dict | None

    @property
    def has_the_only_spread(self) -> bool:
        """True if the call's only `**` argument is the dict that an earlier `apply` wrote for this test."""
        spreads = self.call.spreads
        return self.earlier is not None and len(spreads) == 1 and isinstance(spreads[0].value, ast.Name)

    @property
    def earlier_keywords(self) -> dict[str, str]:
        """The keywords that an earlier `apply` has put under this test, with their values as source text."""
        if self.earlier is None:
            return {}
        keywords = {}
        for key, value in zip(self.earlier.keys, self.earlier.values, strict=True):
            assert isinstance(key, ast.Constant)
            keywords[str(key.value)] = self.call.file.text_of(value)
        return keywords

    def can_carry(self, keywords: dict[str, str]) -> bool:
        """Returns True if those of these keywords that the call has now can be moved into a dict.

        That dict is for datasets that fail the class test, which must keep the user's own values.
        """
        written = self._written(keywords)
        if written and self.call.has_a_spread:
            return False
        return all(self.call.file.can_remove(keyword, self.call.node) for keyword in written)

    def write(self, keywords: dict[str, str]) -> None:
        """Edits the call to get these keywords only if its dataset has the class that was checked.

        Their values are source text. An `if` above the call chooses between a dict of them and a dict of the
        user's own values. If an earlier `apply` has written that `if`, only its dict of tuned keywords is
        updated.
        """
        file = self.call.file
        if self.earlier is not None:
            lines = self._lines_of_a_dict(self.earlier_keywords | keywords, self.earlier.col_offset)
            file.replace(self.earlier, file.line_break_at(self.earlier).join(lines))
            return

        name = file.unused_name(self.answer.names.loader_kwargs)
        written = self._written(keywords)
        own_values = {str(keyword.arg): file.text_of(keyword.value) for keyword in written}
        comment = textwrap.wrap(guard.reason_for(self.answer), WIDTH - self.statement.col_offset - len("# "))
        lines = [f"# {line}" for line in comment]
        lines += self._lines_of_an_assignment(name, own_values, indent="")
        lines.append(f"if {self.condition}:")
        lines += self._lines_of_an_assignment(name, keywords, indent=file.one_indent)
        file.add_lines_above(self.statement, lines)
        self.call.spread_in_place_of(written, name)

    def _written(self, keywords: dict[str, str]) -> list[ast.keyword]:
        """Returns the call's own keyword arguments that have one of these names."""
        return [keyword for keyword in self.call.node.keywords if keyword.arg in keywords]

    def _lines_of_an_assignment(self, name: str, keywords: dict[str, str], indent: str) -> list[str]:
        """Returns the lines of `name = {...}`. `indent` is added to the call's own indentation."""
        start = f"{name} = "
        first, *others = self._lines_of_a_dict(keywords, self.statement.col_offset + len(indent + start))
        return [indent + line for line in (start + first, *others)]

    def _lines_of_a_dict(self, keywords: dict[str, str], column: int) -> list[str]:
        """Returns a dict that begins at this column: on one line if it fits, or else an entry to a line."""
        entries = [f"{literal(name, self.call.file.quote)}: {text}" for name, text in keywords.items()]
        one_line = "{" + ", ".join(entries) + "}"
        if column + len(one_line) <= USUAL_WIDTH:
            return [one_line]
        return ["{", *(f"{self.call.file.one_indent}{entry}," for entry in entries), "}"]


def class_test_for(answer: CallAnswer, call: Call, alternatives: list[Alternative]) -> ClassTest | None:
    """Returns an `if` on the dataset's class that gives tuned keywords only to checked data, or None.

    It is for a DataLoader call that may also get datasets of other classes, which were not checked.
    `alternatives` are the ways in which the source builds that dataset.

    The result is None if the answer has extra code, if the class does not tell the datasets apart, or if the
    call cannot be edited so simply. In particular, the call must take its dataset first and the tuned
    settings by name (`takes_keywords`), and have no `tuned(...)` from an earlier `apply` around it
    (`was_wrapped`).
    """
    if answer.codes or not guard.goes_by_class(answer) or not guard.may_build_others(answer):
        return None
    if not answer.site.takes_keywords or answer.site.was_wrapped or not call.is_readable:
        return None
    dataset = call.value_of("dataset")
    statement = call.file.statement_that_is(call.node)
    subset_counts = {alternative.subsets for alternative in alternatives}
    checked_classes = guard.checked_classes_of(answer)
    if not isinstance(dataset, ast.Name) or statement is None:
        return None
    # The test reaches into Subsets with `.dataset`, so every dataset must have the same number of them.
    if len(subset_counts) != 1 or len(checked_classes) != 1:
        return None
    subsets = subset_counts.pop()
    if subsets != answer.site.subsets:
        return None

    tested = dataset.id
    for _ in range(subsets):
        tested += ".dataset"
    (checked,) = [other for other in alternatives if other.class_name == checked_classes[0]]
    condition = f"type({tested}).__name__ == {literal(checked.class_name, call.file.quote)}"
    if "type" in call.file.variables:
        condition = f"{tested}.__class__.__name__ == {literal(checked.class_name, call.file.quote)}"
    elif _can_name_the_class(checked, call):
        condition = f"type({tested}) is {ast.unparse(checked.call.func)}"
    return ClassTest(answer, call, statement, condition, _earlier_dict(call, statement, condition))


def _can_name_the_class(checked: Alternative, call: Call) -> bool:
    """Returns True if the name by which the dataset's constructor is called is in scope at the loader's call.

    That is so if the constructor's call is in the same file, and uses a name that its top level imports.
    """
    text = ast.dump(checked.call, include_attributes=True)
    calls = [node for node in ast.walk(call.file.tree) if isinstance(node, ast.Call)]
    if not any(ast.dump(node, include_attributes=True) == text for node in calls):
        return False
    name = root_name_of(checked.call.func)
    if name in call.file.assigned_names:
        return False
    for statement in call.file.imports_before(call.node):
        for alias in statement.names:
            if name == (alias.asname or alias.name.partition(".")[0]):
                return True
    return False


def _earlier_dict(call: Call, statement: ast.stmt, condition: str) -> ast.Dict | None:
    """Returns the dict of tuned keywords that an earlier `apply` wrote above this call, or None.

    It looks for `if CONDITION: name = {...}` just above the call, whose last `**` argument must be `**name`.
    """
    test = call.file.statement_above(statement)
    if not isinstance(test, ast.If) or test.orelse or len(test.body) != 1:
        return None
    if ast.unparse(test.test) != ast.unparse(ast.parse(condition)):
        return None
    assignment = test.body[0]
    if not isinstance(assignment, ast.Assign) or not isinstance(assignment.value, ast.Dict):
        return None
    has_plain_keys = all(isinstance(key, ast.Constant) for key in assignment.value.keys)
    if has_plain_keys and ast.unparse(assignment.targets[0]) == call.last_unpacked:
        return assignment.value
    return None
