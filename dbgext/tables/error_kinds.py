"""What the words of an error say of its origin: the rank's own fault, or one that only follows from a peer's.

torch raises nearly all of these as RuntimeError, and a log has no types at all, so the words are all there is.
"""

import re
from typing import Literal, TypeAlias

ErrorKind: TypeAlias = Literal["outside", "mismatch", "timeout", "lost_peer", "out_of_memory", "own"]

# The first kind that fits counts.
_WORDS: dict[ErrorKind, tuple[str, ...]] = {
    "outside": (
        r"^KeyboardInterrupt\b",
        r"SignalException\b",
        r"SIGTERMException\b",
        "is killed by signal: Terminated",
    ),
    "mismatch": (
        r"op\.(preamble\.length|nbytes|nread) (<=|==) ",
        "Detected mismatch between collectives on ranks",
        "DDP expects same model across all ranks",
        "appears not to match (sizes|strides) of the same param",
    ),
    "timeout": (
        r"Timed out waiting \d+ms for (recv|send) operation",
        "Watchdog caught collective operation timeout",
        "timeout watchdog detected operation timeout",
        "failed to pass monitoredBarrier",
        r"Timed out after \d+ seconds waiting for clients",
        r"wait timeout after \d+ms",
        "Socket Timeout",
        r"gloo/transport/\S+ Connect timeout",
        "Timed out initializing process group in store based barrier",
        r"RendezvousTimeoutError\b",
        "The client socket has timed out",
        r"WorkNCCL\(.*\) ran for \d+ milliseconds before timing out",
    ),
    "lost_peer": (
        "Connection closed by peer",
        r"gloo/transport.*(Read error|writev|Connection reset by peer|Broken pipe|Socket (unexpectedly )?closed)",
        "Gloo connectFullMesh failed",
        "ncclRemoteError",
        "successfully reached monitoredBarrier",
        "Connection closed by remote peer",
        r"RendezvousConnectionError\b",
        "remote process exited",
        "NCCL communicator was aborted",
        "(recvValue|sendBytes) failed on",
        "Failed to recv, got 0 bytes",
        "retrieving ncclUniqueId from",
        r"Dist(Network|Store)Error\b(?!.*(EADDRINUSE|failed to listen))",
    ),
    "out_of_memory": (
        r"OutOfMemoryError\b",
        r"^MemoryError\b",
        r"_ArrayMemoryError\b",
        "(CUDA|HIP|XPU)( error:)? out of memory",
        "Cuda failure (2 )?'out of memory'",
        "CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
        "DefaultCPUAllocator: (can't allocate|not enough) memory",
        "std::bad_alloc",
        r"\[Errno 12\] Cannot allocate memory",
    ),
}
_PATTERNS = {kind: re.compile("|".join(words), re.DOTALL) for kind, words in _WORDS.items()}


def kind_of(error: str) -> ErrorKind:
    """Of an exception as its traceback's last line has it, `Type: message`, or of what C++ prints as it aborts."""
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(error)), "own")


def kind_of_chain(error: str, origin: str | None) -> ErrorKind:
    """An error that was raised while another was handled is of that one's kind, unless it tells its own."""
    kind = kind_of(error)
    return kind_of(origin) if origin and kind == "own" else kind
