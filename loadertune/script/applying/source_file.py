"""Edits a Python file by splicing text in at the positions of its syntax tree. No other byte changes."""

import ast
import io
import re
import tokenize
from collections.abc import Sequence

Node = ast.expr | ast.keyword | ast.stmt
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # unlike splitlines, as Python reads them
_NOT_CODE = re.compile(r"#[^\r\n]*|\\")  # between two tokens
_USUAL_WIDTH = 88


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
        text = self._text
        for start, end, new in sorted(self._splices, key=lambda splice: splice[:2])[
            ::-1
        ]:  # ties keep their order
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
        if not items:
            return
        parts: list[Node] = (
            [*holder.args, *holder.keywords] if isinstance(holder, ast.Call) else [*holder.values]
        )
        closing = self._end(holder) - 1
        if not parts:
            self._insert(closing, ", ".join(items))
            return
        first, last = min(parts, key=self._start), max(parts, key=self._end)
        gap = _NOT_CODE.sub(lambda found: " " * len(found[0]), self._text[self._end(last) : closing])
        end, has_comma = self._end(last) + len(gap.rstrip()), "," in gap
        line_number = holder.end_lineno or 0
        line, line_start = self._lines[line_number - 1], self._offset(line_number, 0)
        indent, newline = self._indent_of(last.lineno), self._newline(last.lineno)
        if last.lineno == holder.lineno:
            indent += " " * (self._start(first) - self._offset(first.lineno, 0) - len(indent))
        if end <= line_start:  # the bracket has a line of its own
            self._insert(end, "," * (not has_comma))
            added = f",{newline}".join(indent + item for item in items)
            self._insert(line_start, added + "," * has_comma + newline)
            return
        width = max(_USUAL_WIDTH, *map(len, self._lines))
        space = " " if len(", ".join([line, *items])) <= width else newline + indent
        self._insert(end, "," * (not has_comma) + space + f",{space}".join(items) + "," * has_comma)

    def add_import(self, statement: str, before: ast.Call) -> None:
        """After the file's own imports, since it may set variables before it imports torch."""
        body = self.tree.body
        if ast.unparse(ast.parse(statement)) in map(ast.unparse, body):
            return
        earlier = [node for node in body if (node.end_lineno or 0) < before.lineno]
        leading = earlier[: ast.get_docstring(self.tree) is not None]
        leading += [node for node in earlier if isinstance(node, ast.Import | ast.ImportFrom)]
        opening = min(node.lineno for node in (body[0], *getattr(body[0], "decorator_list", ())))
        number = (leading[-1].end_lineno or 0) + 1 if leading else opening
        self._insert(self._offset(number, 0), f"{statement}\n".replace("\n", self._newline(number - 1)))

    @property
    def runs_by_its_path(self) -> bool:
        """Whether `python FILE` does something, and works."""
        is_relative = any(isinstance(node, ast.ImportFrom) and node.level for node in self.tree.body)
        tests = (ast.unparse(node.test) for node in self.tree.body if isinstance(node, ast.If))
        return not is_relative and any("__main__" in test for test in tests)

    def _with_its_comments(self, node: ast.expr, new: str) -> str:
        tokens = tokenize.generate_tokens(io.StringIO(f"({self.text_of(node)})", newline=None).readline)
        gap = self._newline(node.lineno) + self._indent_of(node.lineno)
        comments = "".join(f"{token.string}{gap}" for token in tokens if token.type == tokenize.COMMENT)
        return f"{new}  {comments}" if comments else new

    def _insert(self, at: int, new: str) -> None:
        self._splices.append((at, at, new))

    def _newline(self, number: int) -> str:
        line = self._lines[max(0, number - 1)]
        endings = (text[len(text.rstrip("\r\n")) :] for text in (line, self._lines[0]))
        return next(filter(None, endings), "\n")

    def _indent_of(self, number: int) -> str:
        line = self._lines[number - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def _offset(self, number: int, column: int) -> int:
        """The tree counts columns in bytes of UTF-8."""
        return sum(map(len, self._lines[: number - 1])) + len(
            self._lines[number - 1].encode()[:column].decode()
        )

    def _start(self, node: Node) -> int:
        return self._offset(node.lineno, node.col_offset)

    def _end(self, node: Node) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)
