"""What a statement has just read. No code of the job's runs for it: no call, no property and no operator."""

import ast
import contextlib
import inspect
import types
from types import FrameType

from dbgext.agent import statements, tensor_numbers, values, variables

_MOST_VARIABLES = 20
_MOST_ELEMENTS = 1 << 22
_DEVICE_PATIENCE_S = 0.5
_PLAIN_KEYS = (str, int, bool)
_MISSING = object()


def describe(frame: FrameType, statement: statements.Statement) -> dict[str, str]:
    scope = {**frame.f_globals, **variables.read_locals(frame)}
    found = dict(_follow(node, scope) for node in statements.variables_of(statement)[:_MOST_VARIABLES])
    shown = {name: value for name, value in found.items() if value is not _MISSING and not values.is_definition(value)}
    return {name: _in_words(value) for name, value in shown.items()}


def _follow(node: ast.expr, scope: dict[str, object]) -> tuple[str, object]:
    """The longest start of `a.b[c].d` that is plain data, and its value."""
    if not isinstance(node, (ast.Attribute, ast.Subscript)):
        return ast.unparse(node), scope.get(node.id, _MISSING) if isinstance(node, ast.Name) else _MISSING
    name, owner = _follow(node.value, scope)
    if owner is _MISSING or name != ast.unparse(node.value):
        return name, owner
    value = _attribute(owner, node.attr) if isinstance(node, ast.Attribute) else _item(owner, node.slice, scope)
    return (name, owner) if value is _MISSING else (ast.unparse(node), value)


def _attribute(owner: object, name: str) -> object:
    value = inspect.getattr_static(owner, name, _MISSING)
    if type(value) is types.MemberDescriptorType:  # A slot.
        with contextlib.suppress(AttributeError, TypeError):
            return value.__get__(owner)
    return _MISSING if hasattr(type(value), "__get__") else value


def _item(owner: object, index: ast.expr, scope: dict[str, object]) -> object:
    key = index.value if isinstance(index, ast.Constant) else _follow(index, scope)[1]
    is_whole_key = isinstance(index, (ast.Constant, ast.Name)) and type(key) in _PLAIN_KEYS
    if is_whole_key and type(owner) in (dict, list, tuple) and isinstance(owner, (dict, list, tuple)):
        with contextlib.suppress(LookupError, TypeError):
            return owner[key]  # type: ignore[call-overload,index,unused-ignore]
    return _MISSING


def _in_words(value: object) -> str:
    numbers = tensor_numbers.describe(value, _MOST_ELEMENTS, _DEVICE_PATIENCE_S)
    return f"tensor({numbers})" if numbers else values.glance(value)
