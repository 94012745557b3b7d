"""The black box: the rank's last look and the signs of its end, written when it stalls, fails or ends."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable

from dbgext.protocol import black_box, channel
from dbgext.protocol.messages.channel import Farewell, Frame, SidecarSetup
from dbgext.protocol.messages.common import Empty, Params
from dbgext.protocol.messages.looks import Crash, Ending
from dbgext.protocol.registry import LOST, Registry
from dbgext.sidecar import process_state
from dbgext.sidecar.crashes import CrashWatch
from dbgext.sidecar.last_look import LastLook
from dbgext.sidecar.obituary import Obituary
from dbgext.sidecar.peers import Peers
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.recorders import with_recorders
from dbgext.sidecar.source_lines import add_source_lines

_SHORTEST_TICK_S = 0.3
_STALLED_TICK_S = 1.0
_MOVING_TICK_S = 2.0
_FAILURE_LOOK_S = 1.0
_START_UP_S = 10.0  # Every job pauses while it starts, and all its ranks at once.
_WRITES_PER_S = 1000  # Of a whole job that stalls.
_OOM_EVERY_S = 5.0
_LINGERING_S = 10.0


class BlackBox:
    def __init__(self, rank: Rank, last: LastLook, peers: Peers, registry: Registry, setup: SidecarSetup) -> None:
        self._rank, self._last, self._peers, self._registry = rank, last, peers, registry
        self._is_first_on_host = setup["local_rank"] == 0
        self._crashes = CrashWatch(setup["handed"]["crashes"], self._on_crash)
        self._obituary = Obituary(rank.process, registry, setup["handed"].get("stderr"))
        self.has_warned = not self._is_first_on_host  # The ranks of a host share their disk.
        self._ending: Ending = {}
        self._is_alarmed = self._is_written = False
        self._write_at: float | None = None
        self._failing: list[threading.Thread] = []
        self._oom_kills = deque([process_state.oom_kills()], maxlen=2)  # The older is surely from before a kill.
        self._count_oom_kills_at = 0.0
        self._looking, self._writing = threading.Lock(), threading.Lock()

    def start(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: _in_background(self._on_sigterm))
        _in_background(self._follow)
        self._crashes.start()

    def on_event(self, frame: Frame, blob: bytes) -> None:
        """On the thread that reads the agent's replies, so it asks and writes nothing."""
        if dump := channel.TIMEOUT_DUMP.found_in(frame):
            self._last.timeout_dump = dump["path"]
        elif channel.EXCEPTION.found_in(frame):
            self._note_failure()
        elif called := channel.EXIT_CALL.found_in(frame):
            self._ending["exit_call"] = self._rank.for_the_record(called)
        elif farewell := channel.FAREWELL.found_in(frame):
            self._on_farewell(farewell, blob)

    def keep(self, _params: Params) -> Empty:
        """For the sidecar of a rank that has failed."""
        was_alarmed, self._is_alarmed = self._is_alarmed, True
        if not was_alarmed and not self._ending and self._look_at_failure():
            _in_background(self._write)
        return {}

    def close(self, status: int | None, ended: float) -> None:
        """Once the rank has gone."""
        self._crashes.finish()
        self._ending |= {"time": ended, "status": status}
        if process_state.oom_kills() > self._oom_kills[0]:
            self._ending["oom_kill"] = True
        if status or (status is None and "farewell" not in self._ending):
            self._failing.append(_in_background(self._spread_the_news))
        self._write()

    def tell_of_failure(self) -> None:
        """After `close`. It returns at once unless this sidecar is the one to tell."""
        for thread in self._failing:
            thread.join()
        self._obituary.tell()

    def _has_ended(self) -> bool:
        return bool(self._rank.exception or self._ending.keys() & {"farewell", "crash", "time"})

    def _follow(self) -> None:
        if self._is_first_on_host:
            self._obituary.make_way()
        while "time" not in self._ending:
            until_due = self._last.due_at() - self._rank.history.idle_for()
            is_stalled = self._last.is_of_a_stall or self._has_ended()
            time.sleep(_STALLED_TICK_S if is_stalled else min(max(until_due, _SHORTEST_TICK_S), _MOVING_TICK_S))
            with contextlib.suppress(Exception):  # The next stall must find this thread alive.
                self._tick()

    def _tick(self) -> None:
        self._obituary.follow_stderr()
        if "time" not in self._ending and time.monotonic() > self._count_oom_kills_at:
            self._count_oom_kills_at = time.monotonic() + _OOM_EVERY_S
            self._oom_kills.append(process_state.oom_kills())
        with self._looking:
            has_changed = not self._has_ended() and self._last.follow()
        if has_changed and self._last.is_of_a_stall:
            self._write_at = self._write_at or time.monotonic() + self._delay()
        elif has_changed:
            self._withdraw()
        if self._write_at and time.monotonic() >= self._write_at:
            self._write_at = None
            self._write()

    def _delay(self) -> float:
        """A stall stops all ranks at once. They take turns at the file system."""
        is_starting = self._rank.history.last_beat["init"] != "after" and not self._rank.has_fallen_silent()
        start_up = max(_START_UP_S - self._rank.history.idle_for(), 0.0) if is_starting else 0.0
        turn = self._rank.process.rank / _WRITES_PER_S
        return start_up + (turn if turn > _SHORTEST_TICK_S else 0.0)

    def _withdraw(self) -> None:
        """The rank moves again. If all were killed now, the stall would be taken for the reason."""
        self._write_at = None
        if self._is_written and self._ending:
            self._write()
        elif self._is_written:
            with self._writing:
                black_box.path_of(self._registry, self._rank.process).unlink(missing_ok=True)
                self._is_written = False

    def _on_farewell(self, farewell: Farewell, blob: bytes) -> None:
        self._ending["farewell"] = time.time()
        communication = with_recorders(farewell.copy(), blob, self._last.entries, False)
        self._last.take_from_farewell(self._rank.with_source_lines(communication))
        # Now, since a scheduler kills what is left once the ranks have gone. And later, if it is stuck in its exit.
        _in_background(self._write)
        self._write_at = time.monotonic() + _LINGERING_S

    def _on_crash(self, crash: Crash) -> None:
        self._ending["crash"] = crash
        add_source_lines(crash["frames"], self._rank.process.pid)
        # gloo aborts on a thread of its own. All else still runs, and shows what the ranks had asked of it.
        if crash["signal"] == signal.SIGABRT and not crash["frames"]:
            alarm = _in_background(self._raise_alarm)
            self._look_at_failure()
            alarm.join()
        self._note_failure()

    def _on_sigterm(self) -> None:
        self._ending["signalled"] = time.time()
        self._write()
        if not self._has_ended() and self._look_at_failure():
            self._write()

    def _note_failure(self) -> None:
        """While the rank still exists."""
        self._failing += map(_in_background, (self._spread_the_news, self._write))

    def _spread_the_news(self) -> None:
        self._raise_alarm()  # First: the other ranks have a tenth of a second to live, and the obituary takes a core.
        self._obituary.prepare()

    def _raise_alarm(self) -> None:
        was_alarmed, self._is_alarmed = self._is_alarmed, True
        if not was_alarmed:
            self._peers.raise_alarm(_FAILURE_LOOK_S)

    def _look_at_failure(self) -> bool:
        with self._looking:
            return self._last.take_at_failure(_FAILURE_LOOK_S)

    def _write(self) -> None:
        with self._writing:
            path = black_box.path_of(self._registry, self._rank.process)
            try:
                black_box.write(path, black_box.encode(self._box(), self._rank.secrets))
                self._is_written = True
            except Exception as error:  # The exit note must still follow.
                with contextlib.suppress(OSError):
                    (self._registry.folder_of(self._rank.process.job) / LOST).touch(0o600)
                self._warn_once(f"cannot write the black box in {path.parent}: {getattr(error, 'strerror', error)}")

    def _warn_once(self, problem: str) -> None:
        if not self.has_warned and self._registry.folder.exists():
            self.has_warned = True
            self._obituary.say(f"{problem}. The job goes on.")

    def _box(self) -> black_box.Box:
        ending = self._ending.copy()
        last_frames = self._rank.exception or ending.get("crash") or ending.get("exit_call")
        look, kept = self._last.describe(last_frames["frames"] if last_frames else [])
        return {
            "version": black_box.VERSION,
            "started": self._rank.process.started,
            "time": time.time(),
            "look": look,
            "kept": kept,
            "exception": self._rank.exception,
            "ending": ending,
            "history": self._rank.timeline.describe({"most_rows": 4 * self._last.entries, "readings": "few"}),
        }


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
