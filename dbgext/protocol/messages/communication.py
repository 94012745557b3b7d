"""What a rank has issued: its recorders' entries, and what the agent adds to them."""

from typing import TypeAlias, TypedDict

from dbgext.protocol.messages.common import PackedRanks
from dbgext.protocol.messages.stacks import StackFrame

Mark: TypeAlias = tuple[str, str, int | None, float, float | None]  # Group, op, root, start and end.
TransferCount: TypeAlias = tuple[str, str, int | None, int]  # Group, op, the peer's rank in the group, and count.
DeviceTransfer: TypeAlias = tuple[str, str, int | None, int, float]  # The same, and when the latest began.
SPLIT = "split"  # The name of a GroupCreation begins so if it is a call of split_group.


class RecordedCall(TypedDict):
    group: str
    desc: str
    name: str
    input_sizes: list[list[int]]
    output_sizes: list[list[int]]
    input_dtypes: list[str]
    output_dtypes: list[str]
    pg_id: str
    timeout: float
    thread: int
    is_p2p: bool
    stack: int  # An index of the recorder's `stacks`.


class GroupConfig(TypedDict, total=False):
    """Snapshots hold these as torch wrote them."""

    desc: object
    ranks: object  # A list, or the text of one.


class _Recorded(TypedDict):
    calls: list[RecordedCall]
    stacks: list[list[StackFrame]]
    pg_config: dict[str, GroupConfig]
    pg_status: dict[str, tuple[int, int]]  # By the rank's own id of a group: enqueued and completed.
    # Columns, with an item for each entry.
    call: list[int]  # An index of `calls`.
    record: list[int]
    seq: list[int]
    p2p_seq: list[int]
    created_ns: list[int]
    done: list[bool]


class Recorded(_Recorded, total=False):
    """One FlightRecorder. A job repeats a few calls, so each is described once."""

    completed_ns: list[int]  # When the watchdog saw it complete, or 0. Only a device's recorder has this column.
    started: list[bool]  # These two need TORCH_NCCL_ENABLE_TIMING.
    duration_ms: list[float]  # On the device, or -1.
    raw: list[dict[str, object]]  # The entries as torch wrote them.


class _GroupState(TypedDict):
    name: str
    desc: str
    members: PackedRanks
    backend: str
    issued: int
    created: float


class GroupState(_GroupState, total=False):
    issued_by: dict[str, int]  # By backend: each numbers its own operations.


class _GroupCreation(TypedDict):
    name: str
    desc: str
    members: PackedRanks
    timeout: float | None
    started: float
    finished: float | None


class GroupCreation(_GroupCreation, total=False):
    needs: PackedRanks  # Those who must come, where they are not just the members.


class Splits(TypedDict):
    """Of one all_to_all: the elements for and from each rank of the group."""

    group: str
    began: float
    sends: list[int]
    receives: list[int]


class Initialisation(TypedDict, total=False):
    """Empty before init_process_group."""

    started: float
    timeout: float | None
    finished: float | None
    backend: str


class _Transfer(TypedDict):
    group: str
    op: str
    peer: int | None
    tag: int
    ordinal: int
    shape: list[int]
    dtype: str
    created: float
    waited: float | None
    waiter: int | None
    finished: float | None


class Transfer(_Transfer, total=False):
    """A send or receive on gloo, which no recorder has."""

    site: StackFrame | None  # Of a send that has finished.


class AgentAccount(TypedDict, total=False):
    """Dumps and torch's debug server have none of this."""

    time: float
    issued: int
    init: Initialisation
    groups: list[GroupState]
    creations: list[GroupCreation]
    timeouts: dict[str, float]
    transfers: list[Transfer]
    transfer_counts: list[TransferCount]
    device_transfers: list[DeviceTransfer]
    splits: list[Splits]
    marks: list[Mark]
    last_poll: float
    hooked: list[str]  # The backends that torch records through a hook.


class Communication(AgentAccount):
    recorders: list[Recorded]
