"""The rank's side of `eval --fetch`. A value is kept under a ticket between the requests."""

import time

from dbgext.agent import evaluate, output, values
from dbgext.agent.notices import notice
from dbgext.agent.parcels import Parcel
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.limits import MAX_FETCHED_PART_BYTES
from dbgext.protocol.messages.common import Empty
from dbgext.protocol.messages.fetching import Layout, Offer, OfferParams, PartParams, TicketParams
from dbgext.protocol.text import one_line

_KEPT_S = 15.0  # Beyond the request's own timeout, for which the client may wait for other ranks.

_parcels: dict[str, tuple[Parcel, float]] = {}  # With the time at which each is dropped.


def offer(params: OfferParams) -> Offer:
    notice(f"{one_line(params['user'])} fetches a value from rank {params['rank']}")
    frame = evaluate.find_frame(params.get("frame"))
    printed: list[str] = []
    reply: Offer
    try:
        with output.capture(printed.append):
            parcel = Parcel(evaluate.value_of(params["expression"], frame))
        _keep(params["ticket"], parcel, params["timeout"])
        reply = {"size": parcel.size, "largest_shape": parcel.largest_shape}
    except DbgextError:
        raise
    except BaseException as error:
        reply = {"error": values.describe_error(error)}
    return {**reply, "printed": values.cut("".join(printed))}


def copy(params: TicketParams) -> Layout:
    parcel = _find(params)
    parcel.fill(params["timeout"] / 2)
    return {"nodes": parcel.nodes}


def part(params: PartParams) -> tuple[Empty, bytes | memoryview]:
    parcel, start = _find(params), params["offset"]
    end = min(start + min(params["length"], MAX_FETCHED_PART_BYTES), parcel.size)
    return {}, memoryview(parcel.content)[start:end] if parcel.content else b""


def drop(params: TicketParams) -> Empty:
    _parcels.pop(params["ticket"], None)
    return {}


def drop_abandoned() -> None:
    for ticket, (_, until) in _parcels.copy().items():
        if until < time.monotonic():
            _parcels.pop(ticket, None)


def _keep(ticket: str, parcel: Parcel, timeout: float) -> None:
    _parcels[ticket] = parcel, time.monotonic() + timeout + _KEPT_S


def _find(params: TicketParams) -> Parcel:
    if not (kept := _parcels.get(params["ticket"])):
        raise DbgextError("it has dropped the value, since the client was silent for too long. Try again")
    _keep(params["ticket"], kept[0], params["timeout"])
    return kept[0]
