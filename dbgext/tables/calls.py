"""One recorded call in common words, with only what all ranks of a group must agree on as its size and dtype."""

import math
import re

from dbgext.protocol.replies import Json

_TRANSFER = re.compile(r"(send|recv)(?:\w* (\d+)(?:->|<-)(\d+))?")
_OPS = {
    "all_reduce_barrier": "barrier",
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "all_gather_base": "all_gather",
    "allgather_base": "all_gather",
    "all_gather_into_tensor_coalesced": "all_gather",
    "all_gather_single": "all_gather",
    "reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def describe_call(call: Json) -> Json:
    name = call["name"].rpartition(":")[2]
    transfer = _TRANSFER.match(name)
    op = transfer[1] if transfer else _OPS.get(name.lstrip("_"), name.lstrip("_"))
    side = _telling_side(op, call)
    dtypes = call[f"{side}_dtypes"] or call["input_dtypes"] or call["output_dtypes"]
    is_sized = op not in ("barrier", "all_to_all", "coalesced") and call[f"{side}_sizes"]
    return {
        "op": op,
        "input_sizes": call["input_sizes"],
        "output_sizes": call["output_sizes"],
        "dtype": _DTYPES.get(dtypes[0], dtypes[0].lower()) if dtypes and op != "barrier" else "",
        "size": min(_elements(call[f"{side}_sizes"]), 2**62) if is_sized else -1,
        "is_transfer": bool(transfer) or call["is_p2p"],
        "local_peer": int(transfer[3]) if transfer and transfer[3] else None,
    }


def _telling_side(op: str, call: Json) -> str:
    """Whether the inputs or the outputs are alike on every rank."""
    if op in ("gather", "scatter"):
        # One rank's share. Backends differ in which side holds it, and leave the other empty off the root.
        counts = {side: _elements(call[f"{side}_sizes"]) for side in ("input", "output")}
        return min([side for side, count in counts.items() if count] or ["input"], key=counts.__getitem__)
    return "output" if op == "all_gather" and call["output_sizes"] else "input"


def _elements(sizes: list[list[int]]) -> int:
    return sum(math.prod(shape) for shape in sizes)
