"""The agent's end of the channel: it starts the sidecar, and serves its requests on threads that sleep otherwise."""

import contextlib
import ctypes
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from dbgext.agent import last_words, threads
from dbgext.agent.notices import warn_once
from dbgext.protocol import channel, procfs
from dbgext.protocol.errors import DbgextError
from dbgext.protocol.failures import Code, RankError, failure_of
from dbgext.protocol.messages.channel import Frame, SidecarSetup
from dbgext.protocol.messages.common import Params

_SIDECAR = Path(__file__).parent.parent / "sidecar" / "__main__.py"
# Otherwise glibc keeps a heap for each thread of the sidecar, and the buffers of its largest replies.
_LEAN = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "131072"}
_MAX_QUICK_RESTARTS = 5
_PR_SET_PTRACER = 0x59616D61

Serve: TypeAlias = Callable[[Params], tuple[object, bytes | memoryview]]


def spawn_sidecar(setup: SidecarSetup) -> socket.socket:
    handed = [number for number in setup["handed"].values() if isinstance(number, int)]
    ours, theirs = socket.socketpair()
    with theirs:
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever default timeout the job has set.
        command = [sys.executable, "-I", "-S", str(_SIDECAR), str(theirs.fileno())]
        # This process forks and ends at once, so the job never finds the sidecar among its children.
        subprocess.run(
            command,
            env=os.environ | _LEAN,
            pass_fds=[theirs.fileno(), *handed],
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    channel.send(ours, channel.encode(setup))
    return ours


class _GuardedSocket(socket.socket):
    """A job that closes all descriptors may then open a file of its own under our number. We must not touch that."""

    def __init__(self, plain: socket.socket) -> None:
        super().__init__(fileno=plain.detach())
        self.setblocking(True)
        self._inode = os.fstat(self.fileno()).st_ino

    def _check(self) -> None:
        if os.fstat(self.fileno()).st_ino != self._inode:
            raise OSError("The job has closed the agent's socket.")

    def recv(self, *args: Any) -> bytes:
        self._check()
        return super().recv(*args)

    def sendall(self, *args: Any) -> None:
        self._check()
        super().sendall(*args)

    def close(self) -> None:
        try:
            self._check()
        except OSError:
            self.detach()
        super().close()


class Link:
    def __init__(self, setup: Callable[[], SidecarSetup], find_handler: Callable[[str], Serve]) -> None:
        self.ready = threading.Event()
        self._setup = setup
        self._find_handler = find_handler
        self._outbox: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        self._socket: socket.socket | None = None
        self._sidecar_pid = 0
        self._closing = False
        self._serving: set[int] = set()
        self._spawn()
        threads.start_thread(self._read)
        threads.start_thread(self._write)

    def tell(self, event: bytes, wait: float = 0.0) -> None:
        """Send an event. Only the writer thread can block on a sidecar that is stopped."""
        self._outbox.put(event)
        if wait:
            self._outbox.put(sent := threading.Event())
            sent.wait(wait)

    def stop_serving(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process: let ours leave first."""
        self._closing = True
        deadline = time.monotonic() + 2
        while self._serving and time.monotonic() < deadline:
            time.sleep(0.005)

    def abandon(self) -> None:
        """In a forked child, which has the socket but none of the threads."""
        if self._socket:
            self._socket.close()
        self._allow_ptrace()

    def _spawn(self) -> None:
        with last_words.descriptors() as handed:
            self._socket = _GuardedSocket(spawn_sidecar({**self._setup(), "handed": handed}))

    def _read(self) -> None:
        restarts = 0
        while self._socket:
            began = time.monotonic()
            # Whatever the reason: a reader that ended in silence would look like a held GIL to the sidecar.
            with contextlib.suppress(Exception):
                while self._dispatch(channel.receive(self._socket)[0]):
                    pass
                break
            restarts = restarts + 1 if time.monotonic() - began < 60 else 1
            try:
                if self._closing:
                    break
                if restarts > _MAX_QUICK_RESTARTS:
                    raise OSError("Its sidecar keeps ending.")
                self._socket.close()
                self._spawn()
            except (OSError, RuntimeError) as error:
                warn_once(error)
                break
        self.ready.set()

    def _dispatch(self, frame: Frame) -> bool:
        """Act on a message. False if the sidecar gives up."""
        if failed := channel.FAILED.found_in(frame):
            warn_once(failed["problem"])
            return False
        if warning := channel.WARNING.found_in(frame):
            warn_once(warning["problem"])
        elif ready := channel.READY.found_in(frame):
            self._sidecar_pid = ready["pid"]
            self._allow_ptrace()
            self.ready.set()
        elif frame["handler"] == channel.BEAT.name:
            self._serve(frame)
            threads.unlist()
        else:
            with contextlib.suppress(RuntimeError):  # No more threads can start.
                threads.start_thread(lambda: self._serve(frame))
        return True

    def _serve(self, request: Frame) -> None:
        self._serving.add(request["id"])
        reply: Frame
        try:
            if self._closing:
                raise RankError(Code.EXITING, "it is shutting down")
            # What waited for the GIL until its sender gave up must not run late.
            if time.monotonic() > request["deadline"]:
                raise DbgextError("the request expired")
            result, blob = self._find_handler(request["handler"])(request["params"])
            reply = {"id": request["id"], "result": result}
            data = channel.encode(reply, blob)
        except Exception as error:
            code, text = failure_of(error, "its agent")
            reply = {"id": request["id"], "error": text, "code": code}
            data = channel.encode(reply)
        finally:
            self._serving.discard(request["id"])
        self._outbox.put(data)

    def _write(self) -> None:
        while True:
            item = self._outbox.get()
            if isinstance(item, threading.Event):
                item.set()
            elif self._socket:
                with contextlib.suppress(OSError):
                    channel.send(self._socket, item)

    def _allow_ptrace(self) -> None:
        """Yama's scope 1 lets only ancestors trace a process, unless it names another. py-spy needs that."""
        if self._sidecar_pid and procfs.read_text("/proc/sys/kernel/yama/ptrace_scope") == "1":
            with contextlib.suppress(Exception):
                ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (self._sidecar_pid, 0, 0, 0)))
