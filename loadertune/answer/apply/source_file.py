"""Edits a Python file by splicing text in at the positions of its syntax tree. No other byte changes."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Sequence

Node = ast.expr | ast.keyword | ast.stmt
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # Unlike splitlines, this splits lines as Python does.
_NOT_CODE = re.compile(r"#[^\r\n]*|\\")  # A comment or a continuation, between two tokens.
_TORCH = re.compile(r"\btorch\b")
USUAL_WIDTH = 88


def _parts_of(holder: ast.Call | ast.Dict) -> list[Node]:
    """Returns the arguments of a call, or the values of a dict."""
    if isinstance(holder, ast.Call):
        return [*holder.args, *holder.keywords]
    return [*holder.values]


def _first_line_of(statement: ast.stmt) -> int:
    """Returns the line on which a statement begins, counting its decorators."""
    decorators = getattr(statement, "decorator_list", [])
    return min([statement.lineno, *(decorator.lineno for decorator in decorators)])


def _imports_run_by(statement: ast.stmt) -> list[ast.Import | ast.ImportFrom]:
    """Returns the imports that a top-level statement may run, such as those under an `if` or a `try`."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    return [node for node in ast.walk(statement) if isinstance(node, ast.Import | ast.ImportFrom)]


def _imports_torch(statements: list[ast.stmt]) -> bool:
    """Returns True if these statements import from torch anywhere, even inside a function."""
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom) and _TORCH.search(ast.unparse(node)):
                return True
    return False


class SourceFile:
    """A file's text, its syntax tree, and the edits that have been asked for. `edited` makes them."""

    def __init__(self, content: bytes) -> None:
        """Raises SyntaxError or ValueError if the content is not Python, or could not be saved unchanged."""
        self._encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        self._text = content.decode(self._encoding)
        if self._text.encode(self._encoding) != content:
            raise ValueError(f"saving it as {self._encoding} would change other lines")
        self.tree = ast.parse(self._text)
        self._lines: list[str] = _LINE.findall(self._text)
        # Each splice is the start and the end of a piece of the text, and what takes its place.
        self._splices: list[tuple[int, int, str]] = []
        self._new_names: set[str] = set()
        # New strings get the kind of quotes that the file has more of.
        self.quote = "'" if self._text.count("'") > self._text.count('"') else '"'

    def edited(self) -> bytes:
        """Returns the content with all the splices made. Raises SyntaxError if that is no longer Python."""
        text = self._text
        # Going backwards keeps the offsets right, and insertions at one place stay in the order of asking.
        in_order = sorted(self._splices, key=lambda splice: splice[:2])
        for start, end, new in reversed(in_order):
            text = text[:start] + new + text[end:]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Any warning is about the user's own lines.
            # Unlike parsing, compiling also refuses a repeated keyword or a late `from __future__`.
            compile(text, "<edited>", "exec", dont_inherit=True)
        return text.encode(self._encoding)

    def text_of(self, node: Node) -> str:
        """Returns a node's source exactly as the file has it."""
        return self._text[self._start(node) : self._end(node)]

    def replace(self, node: ast.expr, new: str) -> None:
        """Replaces an expression, unless it means the same already. The comments inside it are kept."""
        new_node = ast.parse(new, mode="eval").body
        if ast.dump(node) != ast.dump(new_node):
            self._splices.append((self._start(node), self._end(node), self._with_its_comments(node, new)))

    def replace_keyword(self, keyword: ast.keyword, new: str) -> None:
        """Replaces a whole argument, such as `num_workers=4`."""
        self._splices.append((self._start(keyword), self._end(keyword), new))

    def can_remove(self, keyword: ast.keyword, call: ast.Call) -> bool:
        """Returns True if an argument is on one line, with no comment between it and the one before."""
        gap = self._text[self._end_of_the_argument_before(keyword, call) : self._start(keyword)]
        return gap.strip() == "," and keyword.lineno == keyword.end_lineno

    def remove(self, keyword: ast.keyword, call: ast.Call) -> None:
        """Removes an argument for which `can_remove` is true, with the comma before it."""
        self._splices.append((self._end_of_the_argument_before(keyword, call), self._end(keyword), ""))

    def _end_of_the_argument_before(self, keyword: ast.keyword, call: ast.Call) -> int:
        """Returns the index in the text at which the previous argument ends, or else the callee."""
        ends = [self._end(part) for part in (call.func, *_parts_of(call))]
        return max(end for end in ends if end <= self._start(keyword))

    def statement_that_is(self, call: ast.Call) -> ast.stmt | None:
        """Returns the statement that only assigns or returns this call, if that statement begins a line."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return) and node.value is call:
                begins_its_line = node.col_offset == len(self._indent_of(node.lineno))
                continues_a_line = node.lineno > 1 and self._lines[node.lineno - 2].rstrip().endswith("\\")
                if begins_its_line and not continues_a_line:
                    return node
        return None

    def statement_above(self, statement: ast.stmt) -> ast.stmt | None:
        """Returns the statement before this one in the same block, or None if it is the first."""
        for node in ast.walk(self.tree):
            for field in ("body", "orelse", "finalbody"):
                block = getattr(node, field, None)
                if isinstance(block, list) and statement in block[1:]:
                    above: ast.stmt = block[block.index(statement) - 1]
                    return above
        return None

    def add_lines_above(self, statement: ast.stmt, lines: Sequence[str]) -> None:
        """Inserts lines above a statement that begins its line, indented as it is."""
        line_break = self.line_break_at(statement)
        self._insert(self._start(statement), "".join(line + line_break for line in lines))

    def line_break_at(self, node: Node) -> str:
        """Returns the text that begins a new line with the indentation of this node's first line."""
        return self._newline(node.lineno) + self._indent_of(node.lineno)

    @property
    def one_indent(self) -> str:
        """The text that indents a block by one more level."""
        return "\t" if self._is_indented_with_tabs else "    "

    def unused_name(self, wanted: str) -> str:
        """Returns a name for a new variable, with a number if the file or another edit has that name."""
        taken = {*re.findall(r"\w+", self._text), *self._new_names}
        name = wanted
        number = 1
        while name in taken:
            number += 1
            name = f"{wanted}_{number}"
        self._new_names.add(name)
        return name

    def surround(self, first: Node, last: Node, before: str, after: str) -> None:
        """Inserts `before` in front of the first node, and `after` behind the last."""
        self._insert(self._start(first), before)
        self._insert(self._end(last), after)

    def append(self, holder: ast.Call | ast.Dict, items: Sequence[str]) -> None:
        """Adds arguments to a call, or entries to a dict, laid out as those before them are."""
        parts = _parts_of(holder)
        closing_bracket = self._end(holder) - 1
        if not parts:
            self._insert(closing_bracket, ", ".join(items))
            return

        last = max(parts, key=self._end)
        # Parentheses and a comma may follow the last part. Comments are blanked, as they may hold either.
        gap = self._text[self._end(last) : closing_bracket]
        gap = _NOT_CODE.sub(lambda found: " " * len(found[0]), gap)
        end_of_code = self._end(last) + len(gap.rstrip())
        has_a_trailing_comma = "," in gap
        comma_before = "" if has_a_trailing_comma else ","
        comma_after = "," if has_a_trailing_comma else ""
        newline = self._newline(last.lineno)
        indent = self._indent_for_a_new_part(holder)

        closing_line = holder.end_lineno or 0
        start_of_the_closing_line = self._offset(closing_line, 0)
        if end_of_code <= start_of_the_closing_line:
            # The closing bracket has a line of its own, so each item gets one too.
            self._insert(end_of_code, comma_before)
            added = f",{newline}".join(indent + item for item in items)
            self._insert(start_of_the_closing_line, added + comma_after + newline)
            return

        longest_line = max(len(line) for line in self._lines)
        extended_line = ", ".join([self._lines[closing_line - 1], *items])
        space = " "
        if len(extended_line) > max(USUAL_WIDTH, longest_line):
            space = newline + indent
        added = f",{space}".join(items)
        self._insert(end_of_code, comma_before + space + added + comma_after)

    def _indent_for_a_new_part(self, holder: ast.Call | ast.Dict) -> str:
        """Returns the indentation that lines up a new argument or entry with the present ones."""
        parts = _parts_of(holder)
        first = min(parts, key=self._start)
        last = max(parts, key=self._end)
        indent = self._indent_of(last.lineno)
        if last.lineno != holder.lineno:
            return indent
        first_column = self._start(first) - self._offset(first.lineno, 0)
        return indent.ljust(first_column)

    def imports_before(self, call: ast.Call) -> list[ast.Import | ast.ImportFrom]:
        """Returns the imports that always run before this call: those at the top level, above it."""
        statements = self._statements_before(call)
        return [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]

    def imports_module(self, name: str) -> bool:
        """Returns True if the file's top level has `import name` or `from . import name`."""
        for statement in self.tree.body:
            for node in _imports_run_by(statement):
                if ast.unparse(node) in (f"import {name}", f"from . import {name}"):
                    return True
        return False

    def add_import(self, code: str, before: ast.Call) -> None:
        """Adds the lines of an import at the top level, above this call, in the file's own layout."""
        number = self._line_for_an_import(before)
        text = f"{code}\n"
        if self._is_indented_with_tabs:
            text = text.replace("\n    ", "\n\t")
        is_a_block = "\n" in code
        if is_a_block and number > 1 and self._lines[number - 2].strip():
            text = f"\n{text}"
        self._insert(self._offset(number, 0), text.replace("\n", self._newline(number - 1)))

    def _line_for_an_import(self, call: ast.Call) -> int:
        """Returns the number of the line above which to import the answer's code, which imports torch.

        That is after the docstring and the file's own imports, since the file may have to set a variable or
        a path before torch is imported. If only later code imports torch, it is as late as it can be.
        """
        earlier = self._statements_before(call)
        later = self.tree.body[len(earlier) :]
        imports_torch_late = _imports_torch(later) and not _imports_torch(earlier)
        has_a_docstring = ast.get_docstring(self.tree) is not None

        number = _first_line_of(self.tree.body[0])
        for index, statement in enumerate(earlier):
            is_the_docstring = has_a_docstring and index == 0
            # A statement after a semicolon begins on the line before `number`, and may go on below it.
            shares_the_line = statement.lineno < number
            if imports_torch_late or is_the_docstring or shares_the_line or _imports_run_by(statement):
                number = (statement.end_lineno or statement.lineno) + 1
        return number

    def _statements_before(self, call: ast.Call) -> list[ast.stmt]:
        """Returns the top-level statements that end on a line above the statement with this call."""
        earlier = []
        line = call.lineno
        for statement in reversed(self.tree.body):
            if (statement.end_lineno or statement.lineno) >= line:
                # This is the call's own statement, a later one, or one that shares a line with it.
                line = min(line, _first_line_of(statement))
            else:
                earlier.append(statement)
        return earlier[::-1]

    @property
    def _is_indented_with_tabs(self) -> bool:
        with_tabs = [line for line in self._lines if line.startswith("\t")]
        with_spaces = [line for line in self._lines if line.startswith(" ")]
        return len(with_tabs) > len(with_spaces)

    @property
    def variables(self) -> set[str]:
        """The names that the file binds anywhere, other than by importing a module of that name."""
        names = self.assigned_names
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom) and node.module:
                names.update(alias.asname or alias.name for alias in node.names)
            elif isinstance(node, ast.alias) and node.asname:
                names.add(node.asname)
        return names

    @property
    def assigned_names(self) -> set[str]:
        """The names that the file binds anywhere, other than by an import."""
        names = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.arg):
                names.add(node.arg)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(node.name)
        return names

    def _with_its_comments(self, node: ast.expr, new: str) -> str:
        """Returns the text that replaces an expression, followed by the comments that were inside it."""
        # In parentheses, an expression of several lines can be read alone.
        old = io.StringIO(f"({self.text_of(node)})", newline=None)
        line_break = self.line_break_at(node)
        comments = ""
        for token in tokenize.generate_tokens(old.readline):
            if token.type == tokenize.COMMENT:
                comments += token.string + line_break
        if not comments:
            return new
        return f"{new}  {comments}"

    def _insert(self, at: int, new: str) -> None:
        self._splices.append((at, at, new))

    def _newline(self, number: int) -> str:
        """Returns the characters that end this line, such as CRLF, or else those that end the first line."""
        for line in (self._lines[max(0, number - 1)], self._lines[0]):
            ending = line[len(line.rstrip("\r\n")) :]
            if ending:
                return ending
        return "\n"

    def _indent_of(self, number: int) -> str:
        """Returns the spaces and tabs with which this line begins."""
        line = self._lines[number - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _offset(self, number: int, column: int) -> int:
        """Returns a position's index in the text. The tree counts columns in bytes of UTF-8."""
        line_start = sum(len(line) for line in self._lines[: number - 1])
        before_the_column = self._lines[number - 1].encode()[:column].decode()
        return line_start + len(before_the_column)

    def _start(self, node: Node) -> int:
        """Returns the index in the text of a node's first character."""
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: Node) -> int:
        """Returns the index in the text just after a node's last character."""
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)
