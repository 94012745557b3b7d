"""The job's values as bounded JSON or text. Nothing is pickled, and no device is read unless asked."""

import argparse
import dataclasses
import enum
import itertools
import pathlib
import re
import traceback
import types
from typing import Any, TypedDict

from dbgext.agent import tensors
from dbgext.agent.torch_types import Tensor

MAX_TEXT = 20_000
_MAX_ITEMS = 1000
_MAX_SCANNED_ELEMENTS = 1 << 28
_MAX_LISTED_ELEMENTS = 8
_RECORDS = (argparse.Namespace, types.SimpleNamespace)


class TensorSummary(TypedDict, total=False):
    shape: list[int]
    dtype: str
    device: str
    # Where its data could be read.
    min: float
    max: float
    nan_count: int
    values: object


def cut(text: str, most: int = MAX_TEXT) -> str:
    return text if len(text) <= most else f"{text[:most]}… [cut: {len(text):,} characters in all]"


def describe_error(error: BaseException) -> str:
    return cut("".join(traceback.format_exception_only(error)).strip(), 2000)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def summarise_tensor(tensor: Any, read_device: bool = False, most: int = _MAX_SCANNED_ELEMENTS) -> TensorSummary:
    summary: TensorSummary = {"shape": list(tensor.shape), "dtype": dtype_name(tensor), "device": str(tensor.device)}
    # Reading from a device waits for its stream, which in a hung job is for ever.
    data = tensors.plain_data(tensor, most) if read_device or tensor.device.type == "cpu" else None
    if data is not None:
        data = data.float() if data.is_floating_point() and data.element_size() == 1 else data
        is_nan = data.isnan()
        nan_count = int(is_nan.count_nonzero())
        numbers = data[~is_nan] if 0 < nan_count < data.numel() else data
        summary |= {"min": numbers.min().item(), "max": numbers.max().item(), "nan_count": nan_count}
        if data.numel() <= _MAX_LISTED_ELEMENTS:
            summary["values"] = data.tolist()
    return summary


def to_json(value: Any, read_device: bool) -> Any:
    """Plain data as it is, tensors as summaries, and anything else as its repr."""
    budget = _MAX_ITEMS

    def convert(item: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if type(item).__module__ == "numpy" and getattr(item, "shape", None) == ():
            item = item.item()
        if item is None or type(item) in (bool, float) or (type(item) is int and item.bit_length() < 10_000):
            return item
        if type(item) is str:
            return cut(item, MAX_TEXT if depth == 0 else 1000)
        if tensors.is_tensor(item):
            return summarise_tensor(item, read_device)
        if depth < 8 and isinstance(item, (dict, list, tuple)):
            # The budget shrinks as the items are converted.
            kept = itertools.takewhile(lambda _: budget > 0, item)
            mark = f"… [cut: {len(item):,} items in all]"
            if isinstance(item, dict):
                mapping = {cut(str(key), 200): convert(item[key], depth + 1) for key in kept}
                return mapping if len(mapping) == len(item) or budget > 0 else {**mapping, "…": mark}
            items = [convert(each, depth + 1) for each in kept]
            return items if len(items) == len(item) else [*items, mark]
        return glance(item) if _fields(item) or depth >= 8 else cut(repr(item), MAX_TEXT if depth == 0 else 1000)

    return convert(value, 0)


def glance(value: Any, depth: int = 0) -> str:
    """One short line that runs none of the job's code: a repr could block, or have effects."""
    try:
        return cut(_glance(value, depth), 300)
    except Exception:
        return f"<{type(value).__name__}>"


def _glance(value: Any, depth: int) -> str:
    kind = type(value)
    if kind in (str, bytes):
        return repr(value[:301])
    if value is None or kind in (bool, int, float, complex, range) or issubclass(kind, (pathlib.PurePath, enum.Enum)):
        return repr(value)
    if tensors.is_tensor(value):
        summary = summarise_tensor(value, most=_MAX_LISTED_ELEMENTS)
        listed = with_short_numbers(f"{summary['values']}, ") if "values" in summary else ""
        return f"tensor({listed}shape={summary['shape']}, {summary['dtype']}, {summary['device']})"
    if kind.__module__ in ("torch", "numpy") and kind.__name__ in ("Size", "device", "dtype"):
        return repr(value)
    if depth < 2 and kind in (list, tuple, set, dict):
        first = list(itertools.islice(value, 6))
        items = [
            glance(k, 2) + ": " + glance(value[k], depth + 1) if kind is dict else glance(k, depth + 1) for k in first
        ]
        brackets = "[]" if kind is list else "()" if kind is tuple else "{}"
        return brackets[0] + ", ".join(items + [f"… {len(value)} items"] * (len(value) > 6)) + brackets[1]
    if depth < 2 and (fields := _fields(value)):
        return f"{kind.__name__}({', '.join(f'{name}={glance(item, depth + 1)}' for name, item in fields.items())})"
    return f"<{kind.__name__}>"


def with_short_numbers(text: str) -> str:
    return re.sub(r"\d+\.\d{7,}", _rounded, text)


def _rounded(number: re.Match[str]) -> str:
    return f"{float(number[0]):.5f}"


def _fields(value: Any) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(type(value)) or type(value) in _RECORDS
    return dict(itertools.islice(getattr(value, "__dict__", {}).items(), 20)) if is_record else {}


def is_definition(value: object) -> bool:
    return issubclass(type(value), (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type))


def glance_at_variables(variables: dict[str, Any]) -> dict[str, str]:
    """The variables worth showing: a module's frame also holds its imports and definitions."""
    shown = (
        (name, value)
        for name, value in variables.items()
        if name == "__return__" or not (str(name).startswith("__") or is_definition(value))
    )
    return {str(name): glance(value) for name, value in itertools.islice(shown, 100)}
