"""While this rank is being debugged, keep every rank's timeouts extended."""

import contextlib
import threading
import time

from dbgext.protocol import channel
from dbgext.protocol.client import Client
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import HOLD
from dbgext.protocol.messages.code import HoldState
from dbgext.protocol.relaying import Router
from dbgext.sidecar.agent_link import BEAT_S
from dbgext.sidecar.peers import Peers
from dbgext.sidecar.rank import Rank

_LEASE_S = 45.0  # If this sidecar dies, the others restore their timeouts after this long.
_RENEW_S = 10.0
_ASK_TIMEOUT_S = 2.0
_EAGER_S = 5.0
_GRACE_S = 3 * BEAT_S  # After the last sign of a console.
_STANDBY_S = 0.2
_LEFT_S = 5.0  # After the client's last word that another sidecar holds.


class Holder:
    def __init__(self, rank: Rank, peers: Peers, client: Client) -> None:
        self._rank, self._peers, self._router = rank, peers, Router(client)
        self._lock = threading.Lock()
        self._is_holding = False
        self._has_asked = self._is_left = False
        self._wanted_until = self._left_until = 0.0
        self._deadline: float | None = None  # When the first operation that could not be extended times out.
        self._not_held: list[int] = []

    def start(self) -> None:
        """From a thread that must not wait."""
        threading.Thread(target=self.hold, daemon=True).start()

    def keep(self) -> None:
        self._wanted_until = time.monotonic() + _GRACE_S
        if not self._is_holding:
            self.start()

    def leave_to_another(self, is_left: bool) -> None:
        """Of the ranks of one console, one holds for all. The others stand by, and step in if that hold ends."""
        self._is_left = is_left
        self._left_until = time.monotonic() + _LEFT_S * is_left

    def hold(self) -> bool:
        """Extend the timeouts now. True if nothing is in flight that keeps its old one."""
        with self._lock:
            is_new, self._is_holding = not self._is_holding, True
            if self._has_to_begin():
                self._extend()
            self._wanted_until = time.monotonic() + _GRACE_S
            if is_new:
                threading.Thread(target=self._renew, daemon=True).start()
            return self._deadline is None

    def release(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        if self._has_asked:
            self._ask_all(0)
        self._is_holding = self._has_asked = False

    def _has_to_begin(self) -> bool:
        if self._has_asked or time.monotonic() < self._left_until:
            return False
        # A client that is merely slow must not make all its ranks ask all others, which would slow it further.
        return not (self._is_left and self._rank.history.last_beat["held"])

    def _is_debugged(self) -> bool:
        return not self._is_left or self._rank.history.last_beat["debugged"]

    def _extend(self) -> None:
        self._has_asked = True
        self._ask_all(_LEASE_S)

    def describe(self) -> HoldState:
        deadline = self._deadline
        return {"seconds_left": deadline and deadline - time.monotonic(), "not_held": self._not_held}

    def _renew(self) -> None:
        began = asked = time.monotonic()
        while True:
            now = time.monotonic()
            is_due = now - asked > (_RENEW_S if self._deadline is None else 1.0 if now - began > _EAGER_S else 0)
            # One step under the lock: a console that opens meanwhile either keeps this hold, or makes a new one.
            with self._lock:
                if not (self._is_holding and self._is_wanted()):
                    return self._release()
                if is_due := (is_due and self._has_asked) or (self._has_to_begin() and self._is_debugged()):
                    self._extend()
            if is_due:
                asked = now
                if self._deadline is None:
                    with contextlib.suppress(DbgextError):
                        self._rank.ask(channel.PEERS_ARE_SAFE({}), _ASK_TIMEOUT_S)
            time.sleep(0.05 if self._has_asked else _STANDBY_S)

    def _is_wanted(self) -> bool:
        # Silence is no sign that the pause is over: a command may hold the GIL.
        return time.monotonic() < self._wanted_until or self._rank.agent.silent_for() > BEAT_S

    def _ask_all(self, lease: float) -> None:
        me = self._rank.process
        peers = [peer for peer in self._peers.all() if peer.may_be_alive()]
        replies = self._router.ask(peers, HOLD({"holder": me.address_label, "lease": lease}), _ASK_TIMEOUT_S)
        left = [answer.body["seconds_left"] for answer in replies.answers if answer.body["seconds_left"] is not None]
        self._deadline = time.monotonic() + min(left) if left else None
        self._not_held = sorted(set(range(me.world_size)) - {answer.rank for answer in replies.answers})
