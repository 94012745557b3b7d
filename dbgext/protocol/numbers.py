"""Floats for JSON. `float` reads them back."""

import math

from dbgext.protocol.messages.history import Number


def as_number(value: float) -> Number:
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"
