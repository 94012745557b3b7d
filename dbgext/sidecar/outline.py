"""The shape of a source file: the blocks around each line, and which of its loops only wait."""

import ast
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dbgext.protocol.messages.stacks import Block, BlockKind, Poll
from dbgext.sidecar.polls import Module, called_name, quoted

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)
_ENDS_THE_PROCESS = ("exit", "_exit", "abort")


@dataclass(frozen=True, slots=True)
class _Span:
    lines: range
    block: Block | None  # None for a function, whose lines run whatever is around its definition.
    poll: Poll | None = None


@dataclass(frozen=True)
class Outline:
    spans: tuple[_Span, ...]  # Outer ones first.
    writes_files: bool

    def _around(self, line: int) -> list[_Span]:
        found: list[_Span] = []
        for span in self.spans:
            if line in span.lines:
                found = [*found, span] if span.block else []
        return found

    def blocks(self, line: int) -> list[Block]:
        return [span.block for span in self._around(line) if span.block]

    def poll(self, line: int) -> Poll | None:
        return next((span.poll for span in reversed(self._around(line)) if span.poll), None)


@functools.lru_cache(maxsize=64)
def outline_of(path: str, _modified: float) -> Outline:
    """The tree itself is not kept: it takes fifty times the memory of the source."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the job's own escape sequences.
        tree = ast.parse(Path(path).read_bytes())
    module = Module(tree)
    spans = tuple(span for node in ast.walk(tree) for span in _spans(node, module))
    return Outline(spans, bool(module.writes))


def _spans(node: ast.AST, module: Module) -> Iterator[_Span]:
    if isinstance(node, _SCOPES):
        yield _Span(_lines(node.body), None)
        if node.name in module.signal_handlers:
            yield _Span(_lines(node.body), ("signal", node.lineno, f"def {node.name}"))
    elif isinstance(node, ast.If):
        yield _Span(_lines(node.body), ("if", node.lineno, f"if {quoted(node.test)}"))
        yield _Span(_lines(node.orelse), ("else", node.lineno, f"if {quoted(node.test)}"))
    elif isinstance(node, ast.While):
        yield _Span(_lines([node]), ("while", node.lineno, f"while {quoted(node.test)}"), module.poll_in(node))
    elif isinstance(node, ast.For):
        header = f"for {quoted(node.target)} in {quoted(node.iter)}"
        yield _Span(_lines(node.body), ("for", node.lineno, header), module.poll_in(node))
    elif isinstance(node, ast.Try):
        for handler in node.handlers:
            kind: BlockKind = "reraise" if _passes_it_on(handler) else "except"
            header = f"except {quoted(handler.type)}" if handler.type else "except"
            yield _Span(_lines(handler.body), (kind, handler.lineno, header))
        yield _Span(_lines(node.finalbody), ("finally", node.lineno, "finally"))


def _lines(statements: Sequence[ast.stmt]) -> range:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1) if statements else range(0)


def _passes_it_on(handler: ast.ExceptHandler) -> bool:
    """A raise under a condition may not be reached: that is how a loop gives up after its last retry."""
    last = handler.body[-1]
    ends = isinstance(last, ast.Expr) and called_name(last.value) in _ENDS_THE_PROCESS
    return ends or isinstance(last, ast.Raise)
