"""Loops that do nothing but look, sleep and look again. From the outside they are only a sleep."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from dbgext.protocol.messages.stacks import Poll, Via

_FILE_PROBES = {
    *("exists", "lexists", "isfile", "isdir", "is_file", "is_dir", "access", "stat", "getsize", "getmtime"),
    *("glob", "iglob", "listdir", "scandir", "iterdir", "open", "read_text", "read_bytes"),
}
_LOCK_PROBES = {"flock", "lockf"}
_KEY_PROBES = {"check", "get", "add", "num_keys"}
_FILE_WRITES = {
    *("touch", "write_text", "write_bytes", "mkdir", "makedirs", "rename", "replace", "symlink", "move", "copy"),
    *("save", "savez", "save_file", "save_pretrained", "save_to_disk", "remove", "unlink"),
}
_CLOCKS = {"time", "monotonic", "perf_counter", "now"}
_PAUSES = {"sleep", "wait"}
_NO_WORK = {
    *("print", "debug", "info", "warning", "warn", "error", "log", "flush", "format", "join", "Path", "range"),
    *("len", "all", "any", "sum", "min", "max", "int", "str", "list", "sorted", "read", "strip", "decode"),
    *("uniform", "random", "get_rank", "get_world_size", "getpid", "getppid"),
    *_CLOCKS,
    *_PAUSES,
}
_COMMON_WORDS = {"os", "path", "join", "Path", "self", "str", "args", "open", "rank"}
_MOST_CHARACTERS = 120
_LONGEST_LOOP = 30  # In lines.


def quoted(node: ast.AST) -> str:
    return ast.unparse(node)[:_MOST_CHARACTERS]


def called_name(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")


class Module:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree

    @cached_property
    def writes(self) -> list[ast.Call]:
        """The calls that make or remove a file."""
        return [call for call in _calls(self._tree) if called_name(call) in _FILE_WRITES or _opens_to_write(call)]

    @cached_property
    def signal_handlers(self) -> set[str]:
        given = (call.args[-1] for call in _calls(self._tree) if called_name(call) == "signal" and call.args)
        return {ast.unparse(handler).rpartition(".")[2] for handler in given}

    @cached_property
    def _functions(self) -> dict[str, ast.FunctionDef]:
        return {node.name: node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef)}

    def poll_in(self, loop: ast.While | ast.For) -> Poll | None:
        if (loop.end_lineno or 0) - loop.lineno > _LONGEST_LOOP:
            return None
        tests = list(_tests(loop))
        calls = [call for part in (*tests, *loop.body) for call in self._calls_through_helpers(part)]
        in_tests = [call for test in tests for call in self._calls_through_helpers(test)]
        unknown = [call for call in calls if not _probed(call) and not _is_no_work(call)]
        has_pause = any(called_name(call) in _PAUSES for call in calls)
        is_empty = all(isinstance(statement, ast.Pass | ast.Continue) for statement in loop.body)
        if any(call not in in_tests for call in unknown) or not (has_pause or is_empty):
            return None
        probes = [call for call in calls if _probed(call)]
        probe = next((call for call in probes if called_name(call) != "open"), None) or next(iter(probes), None)
        if probe and (via := _probed(probe)):
            return self._poll(loop, via, probe)
        if tests and "FileNotFoundError" in _words(loop):
            return self._poll(loop, "file", tests[-1])
        is_timed = any(called_name(call) in _CLOCKS for call in calls) and not unknown
        is_counted = isinstance(loop, ast.For) or not _assigned(loop).isdisjoint(_words(*tests))
        if not tests or is_timed or is_counted or not has_pause:
            return None
        return self._poll(loop, "condition", tests[0])

    def _calls_through_helpers(self, node: ast.AST) -> Iterator[ast.Call]:
        for call in _calls(node):
            helper = None if _probed(call) else self._functions.get(called_name(call))
            yield from _calls(helper) if helper else [call]

    def _poll(self, loop: ast.stmt, via: Via, probe: ast.expr) -> Poll:
        subject = _subject(probe) if isinstance(probe, ast.Call) and via == "file" else None
        found: Poll = {
            "via": via,
            "probe": quoted(probe),
            "lines": (loop.lineno, loop.end_lineno or loop.lineno),
            "variables": list(dict.fromkeys(_variables(subject))) if subject else [],
        }
        words = _words(subject) - _COMMON_WORDS if subject else set()
        if writer := max(self.writes, key=lambda call: len(words & _words(call)), default=None):
            found["writer"] = writer.lineno if words & _words(writer) else 0
        return found


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Call))


def _tests(loop: ast.While | ast.For) -> Iterator[ast.expr]:
    """What decides whether the loop ends: its conditions, and the calls that it tries again."""
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        yield loop.test
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Return):
            yield node.test
        elif isinstance(node, ast.Try) and node.handlers and _has_an_exit([*node.body, *node.orelse]):
            yield from (call for statement in node.body for call in _calls(statement))


def _has_an_exit(statements: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for statement in statements for node in ast.walk(statement))


def _probed(call: ast.Call) -> Via | None:
    name = called_name(call)
    if name in _KEY_PROBES and "store" in ast.unparse(call.func).lower():
        return "key"
    if name in _LOCK_PROBES:
        return "lock"
    if name == "is_completed":
        return "condition"
    return "file" if name in _FILE_PROBES and not _opens_to_write(call) else None


def _is_no_work(call: ast.Call) -> bool:
    return called_name(call) in _NO_WORK or called_name(call).endswith(("Error", "Exception"))


def _opens_to_write(call: ast.Call) -> bool:
    arguments = (*call.args[-2:], *(each.value for each in call.keywords if each.arg == "mode"))
    texts = (each.value for each in arguments if isinstance(each, ast.Constant) and isinstance(each.value, str))
    return called_name(call) == "open" and any(re.fullmatch(r"[wxa][bt+]*", text) for text in texts)


def _subject(probe: ast.Call) -> ast.expr:
    """The path in `os.path.exists(path)` and in `path.exists()`."""
    return probe.args[0] if probe.args else getattr(probe.func, "value", probe)


def _variables(node: ast.AST) -> Iterator[str]:
    """With their attributes, as in `self.folder`."""
    if isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(r"[\w.]+", dotted := ast.unparse(node)):
        yield dotted
        return
    for child in ast.iter_child_nodes(node):
        yield from _variables(child)


def _assigned(loop: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _words(*nodes: ast.AST) -> set[str]:
    return {word for node in nodes for word in re.findall(r"[A-Za-z_]\w+", ast.unparse(node))}
