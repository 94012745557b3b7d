"""Asking other ranks of this job on a client's behalf."""

from collections.abc import Callable

from dbgext.protocol import handlers, relaying
from dbgext.protocol.client import Client
from dbgext.protocol.failures import Code, RankError
from dbgext.protocol.messages.peers import RelayParams, RelayReply
from dbgext.protocol.process import Process
from dbgext.protocol.ranksets import unpack_members

FindPeers = Callable[[set[int], list[str] | None], list[Process]]


def relay(client: Client, find_peers: FindPeers, order: RelayParams) -> RelayReply:
    name = order["handler"]
    if name == handlers.RELAY.name or not name.isidentifier():
        raise RankError(Code.BAD_REQUEST, f"it does not relay {name[:40]!r}")
    # It merges digests, and passes any other reply on unread: the handler may be a later release's.
    is_digest = name in (handlers.DIGEST.name, handlers.LATENESS.name)
    query = handlers.Query(name, order["params"], handlers.DIGEST.reply if is_digest else object)
    peers = [peer for peer in find_peers(set(unpack_members(order["ranks"])), order["hosts"]) if peer.may_be_alive()]
    # Asked for the whole job, it needs relays of its own.
    asker = relaying.Router(client) if order["hosts"] is None else client
    return relaying.pack(asker.ask(peers, query, order["each_timeout"]))
