"""Edits a Python file by splicing text in at the positions of its syntax tree. No other byte changes."""

import ast
import io
import re
import tokenize
from collections.abc import Sequence

Node = ast.expr | ast.keyword | ast.stmt
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # Unlike splitlines, this splits lines as Python does.
_NOT_CODE = re.compile(r"#[^\r\n]*|\\")  # A comment or a continuation, between two tokens.
_USUAL_WIDTH = 88


def _parts_of(holder: ast.Call | ast.Dict) -> list[Node]:
    if isinstance(holder, ast.Call):
        return [*holder.args, *holder.keywords]
    return [*holder.values]


class SourceFile:
    def __init__(self, content: bytes) -> None:
        """Raises SyntaxError or ValueError for what Python could not read either."""
        self._encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        self._text = content.decode(self._encoding)
        if self._text.encode(self._encoding) != content:
            raise ValueError(f"saving it as {self._encoding} would change other lines")
        self.tree = ast.parse(self._text)
        self._lines: list[str] = _LINE.findall(self._text)
        self._splices: list[tuple[int, int, str]] = []
        self.quote = "'" if self._text.count("'") > self._text.count('"') else '"'

    def edited(self) -> bytes:
        """Returns the content with all the splices made. Raises SyntaxError if that is no longer Python."""
        text = self._text
        # Going backwards keeps the offsets right, and insertions at one place stay in the order of asking.
        in_order = sorted(self._splices, key=lambda splice: splice[:2])
        for start, end, new in reversed(in_order):
            text = text[:start] + new + text[end:]
        ast.parse(text)
        return text.encode(self._encoding)

    def text_of(self, node: Node) -> str:
        return self._text[self._start(node) : self._end(node)]

    def replace(self, node: ast.expr, new: str) -> None:
        if ast.dump(node) != ast.dump(ast.parse(new, mode="eval").body):
            self._splices.append((self._start(node), self._end(node), self._with_its_comments(node, new)))

    def surround(self, first: Node, last: Node, before: str, after: str) -> None:
        self._insert(self._start(first), before)
        self._insert(self._end(last), after)

    def append(self, holder: ast.Call | ast.Dict, items: Sequence[str]) -> None:
        """Adds arguments or entries, laid out as those before them are."""
        parts = _parts_of(holder)
        closing = self._end(holder) - 1
        if not parts:
            self._insert(closing, ", ".join(items))
            return

        first = min(parts, key=self._start)
        last = max(parts, key=self._end)
        # Parentheses and a comma may follow the last part. Comments are blanked, as they may hold either.
        gap = _NOT_CODE.sub(lambda found: " " * len(found[0]), self._text[self._end(last) : closing])
        end = self._end(last) + len(gap.rstrip())
        if "," in gap:
            comma_before = ""
            comma_after = ","
        else:
            comma_before = ","
            comma_after = ""

        newline = self._newline(last.lineno)
        indent = self._indent_of(last.lineno)
        if last.lineno == holder.lineno:
            first_column = self._start(first) - self._offset(first.lineno, 0)
            indent = indent.ljust(first_column)

        closing_line = holder.end_lineno or 0
        line_start = self._offset(closing_line, 0)
        if end <= line_start:
            # The closing bracket has a line of its own, so each item gets one too.
            self._insert(end, comma_before)
            added = f",{newline}".join(indent + item for item in items)
            self._insert(line_start, added + comma_after + newline)
            return
        width = max(_USUAL_WIDTH, *map(len, self._lines))
        fits = len(", ".join([self._lines[closing_line - 1], *items])) <= width
        space = " " if fits else newline + indent
        self._insert(end, comma_before + space + f",{space}".join(items) + comma_after)

    def add_import(self, statement: str, before: ast.Call) -> None:
        """Adds an import after the file's own, since the file may set variables before it imports torch."""
        present = [ast.unparse(node) for node in self.tree.body]
        if ast.unparse(ast.parse(statement).body[-1]) in present:
            return
        number = self._line_for_an_import(before)
        text = f"{statement}\n".replace("\n", self._newline(number - 1))
        self._insert(self._offset(number, 0), text)

    def _line_for_an_import(self, before: ast.Call) -> int:
        """Returns the line after the docstring and the imports that come before this call."""
        opening = self.tree.body[0]
        number = min(node.lineno for node in (opening, *getattr(opening, "decorator_list", ())))
        for node in self.tree.body:
            end = node.end_lineno or 0
            is_the_docstring = node is opening and ast.get_docstring(self.tree) is not None
            if end < before.lineno and (is_the_docstring or isinstance(node, ast.Import | ast.ImportFrom)):
                number = end + 1
        return number

    @property
    def has_a_relative_import(self) -> bool:
        """True if the file works only as part of its package."""
        return any(isinstance(node, ast.ImportFrom) and node.level for node in self.tree.body)

    @property
    def has_a_main_guard(self) -> bool:
        return any(
            isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in self.tree.body
        )

    @property
    def variables(self) -> set[str]:
        """The names that the file binds anywhere, other than by importing a module of that name."""
        names = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.arg):
                names.add(node.arg)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.update(alias.asname or alias.name for alias in node.names)
            elif isinstance(node, ast.alias) and node.asname:
                names.add(node.asname)
        return names

    def _with_its_comments(self, node: ast.expr, new: str) -> str:
        """Returns the text that replaces an expression, followed by the comments that were inside it."""
        tokens = tokenize.generate_tokens(io.StringIO(f"({self.text_of(node)})", newline=None).readline)
        gap = self._newline(node.lineno) + self._indent_of(node.lineno)
        comments = "".join(f"{token.string}{gap}" for token in tokens if token.type == tokenize.COMMENT)
        return f"{new}  {comments}" if comments else new

    def _insert(self, at: int, new: str) -> None:
        self._splices.append((at, at, new))

    def _newline(self, number: int) -> str:
        """Returns the end of this line, or of the first line if this one has none."""
        for line in (self._lines[max(0, number - 1)], self._lines[0]):
            ending = line[len(line.rstrip("\r\n")) :]
            if ending:
                return ending
        return "\n"

    def _indent_of(self, number: int) -> str:
        line = self._lines[number - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _offset(self, number: int, column: int) -> int:
        """Returns a position's index in the text. The tree counts columns in bytes of UTF-8."""
        line_start = sum(len(line) for line in self._lines[: number - 1])
        before_the_column = self._lines[number - 1].encode()[:column].decode()
        return line_start + len(before_the_column)

    def _start(self, node: Node) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: Node) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)
