"""The arguments of one call, however they are written: by name, by position or in a spread dict."""

import ast

from loadertune.script import calls
from loadertune.script.applying.source_file import SourceFile

_BINDS_TIGHTLY = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Dict | ast.DictComp | ast.BinOp


class Call:
    def __init__(self, file: SourceFile, node: ast.Call, positional: tuple[str, ...], prefix: str) -> None:
        self.file, self.node, self._positional, self._prefix = file, node, positional, prefix
        self._spreads = [keyword for keyword in node.keywords if keyword.arg is None]

    @property
    def has_a_spread(self) -> bool:
        return bool(self._spreads)

    @property
    def is_readable(self) -> bool:
        """Whether each argument can be found, or else overridden."""
        places = [self.node.keywords.index(spread) for spread in self._spreads]
        are_adjacent = not places or places[-1] - places[0] < len(places)
        return are_adjacent and not any(isinstance(argument, ast.Starred) for argument in self.node.args)

    @property
    def _dict(self) -> ast.Dict | None:
        only = self._spreads[0].value if len(self._spreads) == 1 else None
        return only if isinstance(only, ast.Dict) else None

    def value_of(self, name: str) -> ast.expr | None:
        given: dict[object, ast.expr] = {}
        for key, value in zip(self._dict.keys, self._dict.values, strict=True) if self._dict else ():
            given = given | {key.value: value} if isinstance(key, ast.Constant) else {}  # it may override
        given.update(zip(self._positional, self.node.args, strict=False))
        given.update((keyword.arg, keyword.value) for keyword in self.node.keywords)
        return given.get(self._prefix + name)

    def give(self, arguments: dict[str, str]) -> None:
        """The values are source text."""
        added = {}
        for name, text in arguments.items():
            if (old := self.value_of(name)) is None:
                added[self._prefix + name] = text
            else:
                self.file.replace(old, text)
        quote = self.file.quote
        entries = [f"{quote}{name}{quote}: {text}" for name, text in added.items()]
        if not self._spreads:
            self.file.append(self.node, [f"{name}={text}" for name, text in added.items()])
        elif self._dict:
            self.file.append(self._dict, entries)
        elif entries:  # a keyword beside the spread could be in it too, which is an error
            for value in (spread.value for spread in self._spreads):
                if not isinstance(value, _BINDS_TIGHTLY):
                    self.file.surround(value, value, "(", ")")
            self.file.surround(self._spreads[0], self._spreads[-1], "**{", f", {', '.join(entries)}}}")

    def pass_through(self, node: ast.expr, function: str, before: str = "") -> None:
        """Makes it `function(before node)`, unless it is that already."""
        if not (calls.is_ours(node) and ast.unparse(node).startswith(f"{function}({before}")):
            self.file.surround(node, node, f"{function}({before}", ")")
