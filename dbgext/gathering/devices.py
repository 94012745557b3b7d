"""Asking the sidecars what the GPUs' driver and NCCL know. Whatever is absent or slow is simply not known."""

import contextlib
import itertools
from collections.abc import Sequence

from dbgext.gathering.asking import Asker
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import DEVICES
from dbgext.protocol.messages.looks import LookReply
from dbgext.protocol.replies import Replies
from dbgext.tables.devices import Devices, device_tables
from dbgext.tables.look import Look

_TIMEOUT_S = 0.8  # A sidecar gives up on the driver and on NCCL in half of that.
_MOST_ASKED = 256
_RAS_READERS = 2  # The port of one may belong to a stopped process, or to another job.
_STILL_S = 1.0
_HAVE_SIDECARS = ("running", "paused", "gil_held", "stopped", "moving")
_CANNOT_TELL_GROUPS = ("gil_held", "stopped")


def read_devices(ask: Asker, look: Look, first: Sequence[int] = ()) -> Devices:
    """For a look with the ranks' groups. Of a large job it asks `first`, and others from all over. Ctrl-C passes."""
    if look.group:
        may_use_nccl = bool(look.groups["on_device"].any() or look.ranks["has_cuda"].any())
    else:
        may_use_nccl = bool(look.ranks["state"].isin(_CANNOT_TELL_GROUPS).any())
    return _read(ask, look, first, with_ras=True) if may_use_nccl else Devices()


def read_listed_devices(ask: Asker, look: Look, statuses: Replies[LookReply]) -> Devices:
    """For `ranks`, whose look has no groups, and which a dashboard repeats all day."""
    if statuses.interrupted or not any(answer.body["status"].get("cuda") for answer in statuses.answers):
        return Devices()
    # A query goes to every process of the job, and while they all move their counts differ by chance.
    is_still = bool((look.ranks["idle"] >= _STILL_S).any())
    not_running = [rank for rank, row in look.rank.items() if row.state != "running"]
    return _read(ask, look, not_running, with_ras=is_still)


def _read(ask: Asker, look: Look, first: Sequence[int], with_ras: bool) -> Devices:
    if not ask.source.is_live or not (chosen := _choose(look, first)):
        return Devices()
    query = DEVICES({"ras_readers": _readers(look, chosen) if with_ras else []})
    with contextlib.suppress(DbgextError):  # From a source, or a release, that has no such handler.
        # A snapshot holds the ranks that were chosen then.
        replies = ask.within(min(ask.timeout, _TIMEOUT_S)).whole(query, None if ask.is_saved else chosen)
        return device_tables(replies, look)
    return Devices()


def _choose(look: Look, first: Sequence[int]) -> list[int]:
    """Half of the room stays for the others, without whom no GPU can stand out."""
    able = [rank for rank, row in look.rank.items() if row.state in _HAVE_SIDECARS]
    if len(able) <= _MOST_ASKED:
        return able
    chosen = set(itertools.islice(filter(set(able).__contains__, first), _MOST_ASKED // 2))
    room = _MOST_ASKED - len(chosen)
    chosen.update(able[len(able) * step // room] for step in range(room))
    return sorted(chosen)


def _readers(look: Look, chosen: list[int]) -> list[int]:
    """One for each of a few hosts. A stopped process keeps its share of the port, and answers nobody."""
    troubled_hosts = {row.host for row in look.rank.values() if row.state == "stopped"}
    by_host = {look.rank[rank].host: rank for rank in reversed(chosen)}
    hosts = sorted(by_host, key=lambda host: (host in troubled_hosts, by_host[host]))
    return [by_host[host] for host in hosts[:_RAS_READERS]]
