"""The statements of the user's source: where each begins, what lies around it, and which variables it reads."""

import ast
import functools
import linecache
from typing import NamedTuple

_BLOCKS = ("body", "orelse", "finalbody")
_NESTED = (ast.stmt, ast.ExceptHandler, ast.match_case)


class Statement(NamedTuple):
    first: int
    spans: tuple[range, ...]  # Its own lines, and then those of each block and statement around it.
    node: ast.stmt | None = None  # None without source.


def at(file: str, line: int) -> Statement:
    """The innermost. A statement that holds others has only the lines of its head."""
    return _by_line(file).get(line) or Statement(line, (range(line, line + 1),))


def variables_of(statement: Statement) -> list[ast.expr]:
    """The names in its head, each with the attributes and indices that follow it, in the order of the source."""
    found: list[ast.expr] = []

    def visit(node: ast.AST) -> None:
        if isinstance(node, ast.expr) and _is_variable(node):
            found.append(node)
        for child in ast.iter_child_nodes(node):
            is_within_a_variable = _is_variable(node) and child is getattr(node, "value", None)
            if not isinstance(child, _NESTED) and not is_within_a_variable:
                visit(child)

    if statement.node:
        visit(statement.node)
    return sorted(found, key=lambda node: (node.lineno, node.col_offset))


def _is_variable(node: ast.AST) -> bool:
    return _is_variable(node.value) if isinstance(node, (ast.Attribute, ast.Subscript)) else isinstance(node, ast.Name)


@functools.lru_cache(maxsize=256)
def _by_line(file: str) -> dict[int, Statement]:
    found: dict[int, Statement] = {}

    def add_blocks(parent: ast.AST, around: tuple[range, ...]) -> None:
        final = getattr(parent, "finalbody", None)  # All ways through a `try` meet there.
        before_final = (range(around[0].start, final[0].lineno),) if final else ()
        for part in [parent, *getattr(parent, "handlers", ()), *getattr(parent, "cases", ())]:
            for block in filter(None, (getattr(part, name, None) for name in _BLOCKS)):
                for node in block:
                    add(node, (_span(block[0], block[-1]), *(() if block is final else before_final), *around))

    def add(node: ast.stmt, around: tuple[range, ...]) -> None:
        if node.lineno in found and found[node.lineno].first == node.lineno:  # As in `if done: break`.
            return
        statement = Statement(node.lineno, (_span(node, node), *around), node)
        found.update(dict.fromkeys(statement.spans[0], statement))
        add_blocks(node, statement.spans)

    try:
        add_blocks(ast.parse("".join(linecache.getlines(file))), ())
    except (SyntaxError, ValueError, RecursionError):  # The file has changed since it was loaded.
        return {}
    return found


def _span(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)
