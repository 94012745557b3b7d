"""Which exceptions are a rank's own, and which only follow from a peer's fault."""

from dbgext.protocol.places import Stack, is_in_torch

_ERRORS_OF_BACKENDS = [f"torch.distributed.Dist{kind}Error" for kind in ("", "Backend", "Network", "Store")]


def raised_in_communication(stack: Stack, exception: str | None) -> bool:
    """Whether a rank died of a peer's fault: a timeout or a closed connection."""
    if not stack or not exception:
        return False
    type_name, _, message = exception.partition(":")
    if type_name in _ERRORS_OF_BACKENDS:
        return True
    # gloo has no type of its own, and raises from backward too.
    is_from_backend = is_in_torch(stack[-1].file, "torch.distributed.distributed_c10d") or "gloo/transport" in message
    return type_name == "RuntimeError" and is_from_backend
