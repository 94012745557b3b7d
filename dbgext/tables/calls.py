"""One recorded call in common words, with only what all ranks of a group must agree on as its size and dtype."""

import math
import re
from typing import NamedTuple

from dbgext.protocol.messages.communication import RecordedCall

_TRANSFER = re.compile(r"(send|recv)(?:\w* (\d+)(?:->|<-)(\d+))?")
_LARGEST = 2**62  # That a column can hold.
# One rank can complete these without all the others.
PARTIAL_OPS = ("broadcast", "reduce", "gather", "scatter", "all_to_all", "coalesced", "?")
# What the ranks of a group must agree on, in the order in which it is compared, and its value where it is not known.
UNKNOWN_PARTS = {"op": "?", "size": -1, "dtype": "", "root": -1}
_OPS = {
    "allgather": "all_gather",
    "ALLGATHER_coalesced": "all_gather",
    "REDUCE_SCATTER_coalesced": "reduce_scatter",
    "alltoall": "all_to_all",
    "gather_single": "gather",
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
OTHER_END = {"send": "recv", "recv": "send"}


class CommonCall(NamedTuple):
    op: str
    dtype: str
    size: int
    is_transfer: bool
    local_peer: int | None


def in_common_words(call: RecordedCall) -> CommonCall:
    name = call["name"].rpartition(":")[2]
    transfer = _TRANSFER.match(name)
    op = transfer[1] if transfer else _OPS.get(name.lstrip("_"), name.lstrip("_"))
    sizes, dtypes = call["input_sizes"], call["input_dtypes"]
    if _is_told_by_outputs(op, call):
        sizes, dtypes = call["output_sizes"], call["output_dtypes"]
    dtypes = dtypes or call["input_dtypes"] or call["output_dtypes"]
    is_sized = op not in ("barrier", "all_to_all", "coalesced") and sizes
    return CommonCall(
        op=op,
        dtype=_DTYPES.get(dtypes[0], dtypes[0].lower()) if dtypes and op != "barrier" else "",
        size=elements(sizes) if is_sized else -1,
        is_transfer=bool(transfer) or call["is_p2p"],
        local_peer=int(transfer[3]) if transfer and transfer[3] else None,
    )


def _is_told_by_outputs(op: str, call: RecordedCall) -> bool:
    """Whether it is the outputs that are alike on every rank, and not the inputs."""
    if op in ("gather", "scatter"):
        # One rank's share. Backends differ in which side holds it, and leave the other empty off the root.
        inputs, outputs = elements(call["input_sizes"]), elements(call["output_sizes"])
        return bool(outputs) and (not inputs or outputs < inputs)
    return op == "all_gather" and bool(call["output_sizes"])


def elements(sizes: list[list[int]]) -> int:
    return max(min(sum(math.prod(shape) for shape in sizes), _LARGEST), -_LARGEST)
