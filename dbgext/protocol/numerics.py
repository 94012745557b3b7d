"""What both ends of `--numerics` agree on."""

from dbgext.protocol.messages.history import Flaw, Number
from dbgext.protocol.text import one_line

LASTING_LOSSES = 8  # So many in a row that are not finite are no passing overflow.
_STEP_BITS = 20


def tick_of(reductions: int, steps_since: int) -> int:
    """Replicas take part in the same reductions, whatever else each does. A job with no wrapper has only its steps."""
    return (reductions << _STEP_BITS) + steps_since


def ticks_passed(tick: int) -> int:
    """A count that grows by about one for each step."""
    return sum(divmod(tick, 1 << _STEP_BITS))


def name_value(value: Number) -> str:
    return "NaN" if value == "nan" else "infinite"


def describe_flaw(flaw: Flaw) -> str:
    """Such as `the input x was NaN`."""
    tensor = one_line(flaw["tensor"], 120)
    subject = {"input": f"the model's input {tensor}", "gradient": f"the gradient of {tensor}"}.get(
        flaw["phase"], tensor
    )
    return f"{subject} was {name_value(flaw['value'])}"
