"""The sidecar's life: listen, register, serve, and end with the rank."""

import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path
from typing import cast

from dbgext.protocol import channel, procfs
from dbgext.protocol.client import Client
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.handlers import KEEP
from dbgext.protocol.messages.channel import Beat, Frame, SidecarSetup
from dbgext.protocol.messages.looks import ExitNote
from dbgext.protocol.process import process_from
from dbgext.protocol.redaction import secrets_in
from dbgext.protocol.registry import RENEW_S, Registry
from dbgext.protocol.secret import load_secret, token_from_environment
from dbgext.sidecar import listening, process_state
from dbgext.sidecar.agent_link import AgentLink
from dbgext.sidecar.black_box import BlackBox
from dbgext.sidecar.devices import DeviceReader
from dbgext.sidecar.gate import Gate
from dbgext.sidecar.handlers import Handlers
from dbgext.sidecar.holds import Holder
from dbgext.sidecar.last_look import LastLook
from dbgext.sidecar.network import Network
from dbgext.sidecar.peers import Peers
from dbgext.sidecar.pyspy import PySpy
from dbgext.sidecar.rank import Rank
from dbgext.sidecar.server import Server

_FIRST_SELF_CHECK_S = 1.5
_SELF_CHECK_S = 10.0
_EXEC_CHECK_S = 0.5


def main(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Schedulers signal every process of a job. The rank may outlive that, and then it still needs its sidecar.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=descriptor)
    setup = cast(SidecarSetup, channel.receive(connection)[0])
    try:
        sidecar = Sidecar(setup, AgentLink(connection))
    except Exception as error:
        channel.send(connection, channel.FAILED.encode({"problem": str(error)}))
    else:
        sidecar.run()


class Sidecar:
    def __init__(self, setup: SidecarSetup, agent: AgentLink) -> None:
        self._process = process = process_from(setup["process"])
        process.renews_note = True
        self._exit_watch = process_state.ExitWatch(process)
        self._registry = Registry(Path(setup["folder"]))
        secret = load_secret(self._registry.folder)
        listener, process.addresses = listening.listen(setup, process.master[1])
        process.port = listener.getsockname()[1]
        self._rank = Rank(process, agent, PySpy(setup["py_spy"]), is_attached=bool(setup.get("attached")))
        self._rank.secrets = [os.fsdecode(secret), *secrets_in(os.environ)]
        client, self._one_host = Client(secret), setup["one_host"]
        self._peers = Peers(process, self._registry, client, setup["one_host"])
        self._network = Network(process, self._peers, client)
        self._holder = Holder(self._rank, self._peers, client)
        self._next_self_check = time.monotonic() + _FIRST_SELF_CHECK_S
        handlers = Handlers(self._rank, self._holder, self._peers, self._network, setup["read_only"])
        self._devices = DeviceReader(self._rank)
        self._devices.add_to(handlers.routes)
        self._box = None
        if setup.get("handed"):
            process.box_keeper = os.getpid()
            self._box = BlackBox(self._rank, LastLook(self._rank, handlers.look), self._peers, self._registry, setup)
            handlers.routes.add(KEEP, self._box.keep)
        self._server = Server(listener, Gate(secret, process), handlers.routes.call)
        self._image = setup.get("image")
        try:
            self._registry.note(process)
        except OSError as error:
            problem = f"Cannot write the registry in {self._registry.folder}: {error.strerror}."
            if not token_from_environment():
                raise DbgextError(f"{problem} Set DBGEXT_DIR to a folder that you can write.") from None
            agent.tell(channel.WARNING.encode({"problem": f"{problem} Connect with --job {process.host}."}))
            if self._box:
                self._box.has_warned = True

    def run(self) -> None:
        agent = self._rank.agent
        threading.Thread(target=self._end_after_exec, daemon=True).start()
        threading.Thread(target=self._renew_note, daemon=True).start()
        agent.start(self._on_event, self._on_beat, on_garbage=lambda: os._exit(1))  # The agent starts another sidecar.
        threading.Thread(target=self._rank.watch_pauses, daemon=True).start()
        if self._rank.is_attached:
            threading.Thread(target=self._rank.watch_from_outside, daemon=True).start()
        if self._box:
            self._box.start()
        self._peers.announce()
        threading.Thread(target=self._server.serve, daemon=True).start()
        agent.tell(channel.READY.encode({"pid": os.getpid()}))
        status, ended = self._exit_watch.wait(), time.time()
        agent.ended.wait(1.0)  # Its last words may still be in the socket.
        note: ExitNote = {"time": ended, "status": status, "exception": self._rank.exception}
        note["communication"] = self._rank.farewell
        if not self._one_host and self._rank.has_failed_to_connect():
            note["network"] = {**self._rank.network(self._network.describe_host()), "init": "exited"}
        if self._box:  # First: whoever sees the note expects the box.
            self._box.close(status, ended)
        self._process.exit = note
        self._note()
        self._rank.clean_up()
        self._holder.release()
        if self._box:
            self._box.tell_of_failure()

    def _end_after_exec(self) -> None:
        """The pid lives on, but not our agent. If the new program is a rank, it has a sidecar of its own."""
        self._rank.agent.ended.wait()
        while self._image and procfs.image(self._process.pid) in (self._image, None):
            time.sleep(_EXEC_CHECK_S)
        if self._image:
            self._process.exit = {"time": time.time(), "status": None, "exception": None}
            self._note()
            os._exit(0)

    def _renew_note(self) -> None:
        while True:
            time.sleep(RENEW_S)
            self._write_note()

    def _on_event(self, frame: Frame, blob: bytes) -> None:
        if claim := channel.CLAIM.found_in(frame):
            self._process.rank, self._process.world_size = claim["rank"], claim["world_size"]
            self._process.confirmed, self._process.master = True, claim["master"]
            self._note()
        elif raised := channel.EXCEPTION.found_in(frame):
            self._rank.note_exception(raised)
        elif farewell := channel.FAREWELL.found_in(frame):
            self._rank.note_farewell(farewell, blob)
        elif news := channel.STEPS.found_in(frame):
            self._rank.timeline.note(news)
        elif scratch := channel.SCRATCH.found_in(frame):
            self._rank.scratch = scratch["folder"]
        elif channel.PAUSED.found_in(frame):
            self._holder.start()
        elif change := channel.PAUSE_CHANGED.found_in(frame):
            self._rank.history.note_pause_change(change)
        if self._box:
            self._box.on_event(frame, blob)

    def _on_beat(self, beat: Beat) -> None:
        self._rank.history.note(beat)
        if beat["debugged"]:
            self._holder.keep()
        self._devices.note(beat)
        if beat["init"] != "in":
            self._next_self_check, self._process.trouble = time.monotonic() + _FIRST_SELF_CHECK_S, None
        elif time.monotonic() > self._next_self_check:
            self._next_self_check = time.monotonic() + _SELF_CHECK_S
            threading.Thread(target=self._check_way_to_store, daemon=True).start()

    def _check_way_to_store(self) -> None:
        """A host that cannot reach the store may be out of the client's reach as well. A shared folder is not."""
        seen = self._rank.network(self._network.describe(with_probes=False))
        before = self._process.trouble["store"] if self._process.trouble else "ok"
        if seen["store"] not in (before, "none"):
            self._process.trouble = None if seen["store"] == "ok" else seen
            self._note()

    def _write_note(self) -> None:
        with contextlib.suppress(OSError):
            if self._registry.folder.exists():  # One that has been deleted stays so.
                self._registry.note(self._process)

    def _note(self) -> None:
        self._write_note()
        if self._process.exit:
            self._peers.announce_change()
        else:  # Not on the thread that reads the agent's replies.
            threading.Thread(target=self._peers.announce_change, daemon=True).start()
