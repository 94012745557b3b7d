"""A tensor's numbers in a few words, so that ranks can be told apart by them. Unlike a glance, this reads a device."""

import contextlib

from dbgext.agent import readback, tensors, values
from dbgext.agent import torch_names as names
from dbgext.protocol.errors import DbgextError

_MOST_IN_A_VIEW = 1 << 16  # Elements of one tensor.
_MOST_TENSORS = 20


def describe(value: object, most: int, patience: float) -> str:
    """Its values, or their range. Empty if it is no tensor, is too large, or its device is at work for that long."""
    if not tensors.is_tensor(value):
        return ""
    # The job's modes would count, trace or redirect our operators.
    with (
        contextlib.suppress(DbgextError, RuntimeError),
        names.NO_TORCH_FUNCTION.get()(),
        names.NO_TORCH_DISPATCH.get()(),
    ):
        if (data := tensors.local_data(value)) is not None and data.numel() <= most:
            return _in_words(values.summarise_tensor(readback.to_host(data, patience)))
    return ""


def in_variables(variables: dict[str, object], may_read_devices: bool) -> dict[str, str]:
    """As a glance has them, with their numbers."""
    found: dict[str, str] = {}
    for name, value in variables.items():
        data = tensors.local_data(value) if tensors.is_tensor(value) else None
        if data is None or not (data.is_cpu or may_read_devices) or len(found) >= _MOST_TENSORS:
            continue
        if numbers := describe(value, _MOST_IN_A_VIEW, patience=0):
            found[name] = f"tensor({numbers}, shape={list(data.shape)}, {values.dtype_name(data)}, {data.device})"
    return found


def _in_words(summary: values.TensorSummary) -> str:
    if "min" not in summary:
        return ""
    nans = f", {summary['nan_count']:,} NaN" if summary["nan_count"] else ""
    spread = f"from {summary['min']} to {summary['max']}{nans}"
    return values.with_short_numbers(str(summary.get("values", spread)))
