"""Reads and changes the arguments of one call, whether they are given by name, by position or in a dict."""

import ast

from loadertune.answer import call_names
from loadertune.answer.apply.source_file import SourceFile

# These need no parentheses after the `**` in a dict.
_BINDS_TIGHTLY = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Dict | ast.DictComp | ast.BinOp


class Call:
    """One call in a source file that is being edited.

    Its methods take DataLoader's own names for arguments. A *spread* is an argument such as `**kwargs`.
    """

    def __init__(self, file: SourceFile, node: ast.Call, positional: tuple[str, ...], prefix: str) -> None:
        self.file = file
        self.node = node
        self._positional = positional  # These are the names of the callee's parameters, in order.
        self._prefix = prefix  # The callee's keywords have this in front of DataLoader's.
        self.spreads = [keyword for keyword in node.keywords if keyword.arg is None]

    @property
    def has_a_spread(self) -> bool:
        """True if the call has an argument such as `**kwargs`."""
        return bool(self.spreads)

    @property
    def is_readable(self) -> bool:
        """True if each argument can be found in the source, or else overridden by an edit.

        That is not so if the call has `*args`, or has `**` arguments that are not next to each other.
        """
        if any(isinstance(argument, ast.Starred) for argument in self.node.args):
            return False
        # Spreads can be merged into one dict only if they are next to each other.
        if not self.spreads:
            return True
        first = self.node.keywords.index(self.spreads[0])
        last = self.node.keywords.index(self.spreads[-1])
        return last - first + 1 == len(self.spreads)

    @property
    def _spread_dict(self) -> ast.Dict | None:
        """The dict in `**{...}`, if that is the call's only `**` argument, or else None."""
        if len(self.spreads) == 1 and isinstance(self.spreads[0].value, ast.Dict):
            return self.spreads[0].value
        return None

    @property
    def last_unpacked(self) -> str:
        """The source of the dict whose entries override all others, as `b` does in `**{**a, **b}`, or ""."""
        if self._spread_dict and self._spread_dict.keys[-1:] == [None]:
            return ast.unparse(self._spread_dict.values[-1])
        if self.spreads:
            return ast.unparse(self.spreads[-1].value)
        return ""

    def value_of(self, name: str) -> ast.expr | None:
        """Returns the expression that is given for this argument, if it is written in the call."""
        given: dict[object, ast.expr] = {}
        if self._spread_dict:
            for key, value in zip(self._spread_dict.keys, self._spread_dict.values, strict=True):
                if isinstance(key, ast.Constant):
                    given[key.value] = value
                else:
                    given.clear()  # A computed key or a nested spread may override all before it.
        given.update(zip(self._positional, self.node.args, strict=False))
        for keyword in self.node.keywords:
            given[keyword.arg] = keyword.value
        return given.get(self._prefix + name)

    def give(self, arguments: dict[str, str]) -> None:
        """Gives the call these arguments, whose values are source text. Those that it has are replaced."""
        added = {}
        for name, text in arguments.items():
            old = self.value_of(name)
            if old is None:
                added[self._prefix + name] = text
            else:
                self.file.replace(old, text)
        if not added:
            return
        if self.spreads:
            quote = self.file.quote
            self._add_inside_the_spreads([f"{quote}{name}{quote}: {text}" for name, text in added.items()])
        else:
            self.file.append(self.node, [f"{name}={text}" for name, text in added.items()])

    def spread_in_place_of(self, keywords: list[ast.keyword], name: str) -> None:
        """Gives the call `**name` in place of these keywords.

        If the call has a `**` argument already, `**name` is merged into it, and `keywords` must be empty.
        """
        if self.spreads:
            self._add_inside_the_spreads([f"**{name}"])
        elif keywords:
            self.file.replace_keyword(keywords[0], f"**{name}")
            for keyword in keywords[1:]:
                self.file.remove(keyword, self.node)
        else:
            self.file.append(self.node, [f"**{name}"])

    def _add_inside_the_spreads(self, entries: list[str]) -> None:
        """Turns `**kwargs` into `**{**kwargs, "name": value}`, with these entries at the end.

        A keyword that was written beside `**kwargs` could be in that dict too, which would raise TypeError.
        """
        if self._spread_dict:
            self.file.append(self._spread_dict, entries)
            return
        for spread in self.spreads:
            if not isinstance(spread.value, _BINDS_TIGHTLY):
                self.file.surround(spread.value, spread.value, "(", ")")
        closing = ", " + ", ".join(entries) + "}"
        self.file.surround(self.spreads[0], self.spreads[-1], "**{", closing)

    def wrap_the_callee(self, function: str, replaces_the_earlier: bool) -> None:
        """Turns `DataLoader(...)` into `function(DataLoader)(...)`, unless an earlier `apply` has done that.

        An earlier answer's wrapper is replaced if `replaces_the_earlier`. Otherwise it stays around the new
        one, whose keywords then override its own.
        """
        wrappers = call_names.wrappers_of(self.node)
        if wrappers and (replaces_the_earlier or ast.unparse(wrappers[-1].func) == function):
            self.file.replace(wrappers[-1].func, function)
        else:
            self.pass_through(call_names.callee_of(self.node), function)

    def pass_through(self, node: ast.expr, function: str, before: str = "") -> None:
        """Wraps an expression in a call of `function`, unless an earlier `apply` has done that.

        `before` is the text of any arguments that come before the expression, with their commas.
        """
        opening = f"{function}({before}"
        is_done = call_names.is_ours(node) and ast.unparse(node).startswith(opening)
        if not is_done:
            self.file.surround(node, node, opening, ")")
