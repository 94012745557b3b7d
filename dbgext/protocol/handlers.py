"""Each request by name, with the type of its parameters and of its reply. A sidecar serves `POST /handler/NAME`."""

from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from dbgext.protocol.messages import code, comparing, devices, fetching, history, measurements, network, peers, walking
from dbgext.protocol.messages.common import Empty, Params
from dbgext.protocol.messages.looks import LookParams, LookReply

Asked = TypeVar("Asked", bound=Params)
Reply = TypeVar("Reply")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Query(Generic[Reply]):
    """A handler with its parameters, as `STACKS({"native": True})` makes it."""

    name: str
    params: Params
    reply: type[Reply]
    variant: str = ""


@dataclass(frozen=True)
class Handler(Generic[Asked, Reply]):
    name: str
    params: type[Asked]
    reply: type[Reply]
    variant: str = ""  # Tells apart two uses of one handler, which a snapshot keeps apart.

    def __call__(self, params: Asked) -> Query[Reply]:
        return Query(self.name, params, self.reply, self.variant)

    def params_in(self, query: Query[Other]) -> Asked | None:
        """The query's parameters, if it is for this handler."""
        return cast(Asked, query.params) if query.name == self.name else None


PING = Handler("ping", Params, Empty)
STATUS = Handler("status", LookParams, LookReply)
STACKS = Handler("stacks", LookParams, LookReply)
COLLECTIVES = Handler("collectives", LookParams, LookReply)
LOOK = Handler("look", LookParams, LookReply)
EARLIER_LOOK = Handler("look", LookParams, LookReply, "look-earlier")  # Only a snapshot has one.

ENV = Handler("env", Params, network.EnvReply)
NETWORK = Handler("network", network.NetworkParams, network.NetworkReply)
PROBES = Handler("network", network.NetworkParams, network.NetworkReply, "probes")  # The source names the probers.
STORE = Handler("store", network.StoreParams, network.StoreReply)
DEVICES = Handler("devices", devices.DevicesParams, devices.DevicesReply)

HISTORY = Handler("history", history.HistoryParams, history.HistoryReply)
TRENDS = Handler("history", history.HistoryParams, history.HistoryReply, "trends")  # As much as a verdict needs.
READINGS = Handler("history", history.HistoryParams, history.HistoryReply, "readings")  # All, of a few ranks.

PROFILE = Handler("profile", measurements.ProfileParams, measurements.ProfileReply)
SAMPLE = Handler("sample", measurements.SampleParams, measurements.SampleReply)
CANCEL = Handler("cancel", measurements.CancelParams, Empty)
COUNTERS = Handler("counters", Params, measurements.CountersReply)
EARLIER_COUNTERS = Handler("counters", Params, measurements.CountersReply, "counters-earlier")
TIME_SPENT = Handler("time_spent", measurements.TimeSpentParams, measurements.TimeSpentReply)

EVAL = Handler("eval", code.EvalParams, code.ValueReply)
FETCH_OFFER = Handler("fetch_offer", fetching.OfferParams, fetching.Offer)
FETCH_COPY = Handler("fetch_copy", fetching.TicketParams, fetching.Layout)
FETCH_PART = Handler("fetch_part", fetching.PartParams, Empty)  # The bytes are attached to the reply.
FETCH_DROP = Handler("fetch_drop", fetching.TicketParams, Empty)
PACE = Handler("pace", Params, comparing.Pace)
COMPARE = Handler("compare", comparing.CompareParams, comparing.CompareReply)
CALL = Handler("call", code.CallParams, code.ValueReply)
HOLD = Handler("hold", code.HoldParams, code.HoldReply)
PDB_OPEN = Handler("pdb_open", code.OpenParams, Empty)
PDB_SEND = Handler("pdb_send", code.SendParams, Empty)
PDB_POLL = Handler("pdb_poll", code.PollParams, code.PollReply)
PDB_COMPLETE = Handler("pdb_complete", code.CompleteParams, code.CompleteReply)
PDB_INTERRUPT = Handler("pdb_interrupt", code.InterruptParams, Empty)
PDB_WALK = Handler("pdb_walk", walking.WalkParams, walking.Whereabouts)
PDB_CLOSE = Handler("pdb_close", code.ConsoleParams, Empty)

MEET = Handler("meet", peers.MeetParams, peers.MeetReply)
KEEP = Handler("keep", Params, Empty)  # A rank on this host has failed: keep a look at yours.
RELAY = Handler("relay", peers.RelayParams, peers.RelayReply)
DIGEST = Handler("digest", peers.DigestParams, peers.DigestReply)
DETAIL = Handler("detail", peers.DigestParams, LookReply)
LATENESS = Handler("lateness", peers.LatenessParams, peers.DigestReply)


def look_params(query: Query[Other]) -> LookParams | None:
    """The parameters of `status`, `stacks`, `collectives` or `look`."""
    return cast(LookParams, query.params) if query.reply is LookReply else None
