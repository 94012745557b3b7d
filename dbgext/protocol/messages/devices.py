"""What the GPU's driver and NCCL tell a sidecar. Neither needs the rank's GIL."""

from typing import TypeAlias, TypedDict

from dbgext.protocol.messages.common import Params

# Its rank in the communicator, its host's address, its pid, its launches, and `unresponsive`, `dead`, `failed` or "".
Member: TypeAlias = tuple[int, str, int, int | None, str]


class GpuUse(TypedDict):
    """From the agent, while it can still answer."""

    uuid: str | None
    ras_address: str | None  # None if the rank does not use NCCL, or has switched RAS off.


class _Gpu(TypedDict):
    uuid: str
    xids: list[int]


class Gpu(_Gpu, total=False):
    """A key is missing where this GPU does not tell it."""

    utilisation: int  # Percent of the driver's last sample in which a kernel ran.
    throttles: list[str]
    ecc_errors: int  # Uncorrected ones, since the driver was loaded.
    lost: bool


class Communicator(TypedDict):
    hash: str
    size: int
    members: list[Member]  # NCCL's text format names only those that stand out.
    others_launched: int | None  # By each member that is not named.


class DevicesParams(Params, total=False):
    ras_readers: list[int]  # The ranks that ask NCCL, whose one answer covers the job.


class DevicesReply(TypedDict, total=False):
    gpu: Gpu | None
    communicators: list[Communicator]
    addresses: list[str]  # Of the host, by which NCCL names it.
