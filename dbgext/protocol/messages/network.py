"""The network as a rank sees it, its store, and its set-up."""

from typing import TypeAlias, TypedDict

from dbgext.protocol.messages.common import Params

Endpoint: TypeAlias = tuple[str, int]


class TcpSocket(TypedDict):
    state: str  # established, connecting or listening
    local: Endpoint
    remote: Endpoint
    unsent: int
    retries: int


class Probe(TypedDict):
    rank: int
    pid: int
    address: str
    to: str  # sidecar or store
    result: str  # ok, or how it failed


class _HostView(TypedDict):
    store: str  # ok, none, or how it cannot be reached
    master: Endpoint
    master_addresses: list[str]
    own_name_addresses: list[str]
    interfaces: list[tuple[str, str]]  # Names and addresses.
    hosts_store: bool
    has_store: bool
    chosen: list[str]  # The addresses on which its backends listen.
    stuck: list[TcpSocket]


class HostView(_HostView, total=False):
    probes: list[Probe]


class NetworkView(HostView):
    world_size: int
    backend: str
    init: str
    variables: dict[str, str]


class NetworkParams(Params, total=False):
    probers: list[int]  # The ranks that probe for their hosts.


class NetworkReply(TypedDict, total=False):
    network: NetworkView | None


class StoreParams(Params, total=False):
    filter: str
    most: int


class StoreReply(TypedDict):
    items: list[tuple[str, str, int | None]]  # Key, value and its length.
    count: int
    joined: list[int]


class EnvReply(TypedDict):
    env: dict[str, str]
