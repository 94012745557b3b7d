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


def is_of_the_forward_pass(flaw: Flaw) -> bool:
    """Then no smaller scale would help. A loss of 16 bits can overflow by being scaled."""
    may_be_overflow = flaw["is_scaled"] and flaw["phase"] == "loss" and flaw["value"] != "nan"
    return flaw["phase"] in ("input", "output", "loss") and not may_be_overflow


def _name_value(value: Number) -> str:
    return "NaN" if value == "nan" else "infinite"


def describe_flaw(flaw: Flaw) -> str:
    """Such as `the input x was NaN`."""
    tensor = one_line(flaw["tensor"], 120)
    subject = {"input": f"the model's input {tensor}", "gradient": f"the gradient of {tensor}"}.get(
        flaw["phase"], tensor
    )
    return f"{subject} was {_name_value(flaw['value'])}"
