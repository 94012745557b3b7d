"""Many ranks behind a few sockets on loopback. The signing, the HTTP and the relays are the product's own.

Each simulated host has an address in 127.0.0.0/8, and each of its eight ranks a port.

    python -m tests.simulated_ranks hung|slow|mesh SIZE CULPRIT     # serves the job `large` until its stdin closes
"""

import contextlib
import dataclasses
import functools
import json
import os
import queue
import selectors
import signal
import socket
import subprocess
import sys
import threading

from dbgext.protocol import signing
from dbgext.protocol.client import Client
from dbgext.protocol.failures import RankError
from dbgext.protocol.process import Process
from dbgext.protocol.registry import VERSION
from dbgext.protocol.secret import load_secret, state_folder
from dbgext.protocol.wire import Head, WireError, parse_head
from dbgext.sidecar.gate import Gate
from dbgext.sidecar.relay import relay
from tests import large_jobs
from tests.harness import ROOT
from tests.mesh.layout import of_about
from tests.mesh.model import MeshJob

NAME = "large"
PER_HOST = 8
_RELAY_PROCESSES = 4


def address_of(host):
    return f"127.{1 + host // 62500}.{host // 250 % 250}.{1 + host % 250}"


def host_at(connection):
    _, high, middle, low = socket.inet_aton(connection.getsockname()[0])
    return (high - 1) * 62500 + middle * 250 + low - 1


def loopback_listeners(count):
    """They take every loopback address, and nothing from another interface."""
    listeners = [socket.socket() for _ in range(count)]
    for listener in listeners:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 5)
        listener.bind(("0.0.0.0", 0))
        listener.listen(4096)
        listener.setblocking(False)
    return listeners


def serve(listeners, handle):
    """`handle(rank, connection, request)` returns the reply, True if it has taken the connection, or None to hang."""
    selector = selectors.DefaultSelector()
    for number, listener in enumerate(listeners):
        selector.register(listener, selectors.EVENT_READ, number)
    while True:
        for key, _ in selector.select():
            if key.data is None:  # The client has given up on a hung rank.
                selector.unregister(key.fileobj)
                key.fileobj.close()
                continue
            with contextlib.suppress(OSError):
                for _ in range(64):
                    connection, _ = key.fileobj.accept()
                    reply = handle(host_at(connection) * len(listeners) + key.data, connection, _request(connection))
                    if reply is None:
                        selector.register(connection, selectors.EVENT_READ)
                    elif reply is not True:
                        with connection:
                            connection.sendall(reply)


def _request(connection):
    data = b""
    try:
        while not (head := parse_head(data)) or len(data) < head.body_start + head.body_length:
            if not (chunk := connection.recv(1 << 16)):
                raise WireError("the request ends early")
            data += chunk
    except WireError as error:  # Another test's client may still call the port's last owner.
        connection.close()
        raise ConnectionError from error
    return head, data[head.body_start :]


class Cluster:
    def __init__(self, job, silent, dead_relays):
        self._job, self._silent, self._dead_relays = job, silent, dead_relays
        self._secret, self._listeners = load_secret(state_folder()), loopback_listeners(PER_HOST)
        self._ports = [listener.getsockname()[1] for listener in self._listeners]
        self._to_relays, self._from_server = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._orders = queue.SimpleQueue()

    def process(self, rank):
        host = rank // PER_HOST
        where = {"addresses": [address_of(host)], "port": self._ports[rank % PER_HOST], "started": 1.0}
        return Process(NAME, "", f"launch{host}", "0", f"node{host:05}", 1000 + rank, rank, self._job.size, **where)

    def register(self):
        (folder := state_folder() / "jobs" / NAME).mkdir(parents=True)
        template = {"version": VERSION, **dataclasses.asdict(self.process(0))}
        for first in range(0, self._job.size, PER_HOST):
            own = [self.process(rank) for rank in range(first, min(first + PER_HOST, self._job.size))]
            notes = [
                template | {n: getattr(p, n) for n in ("launch", "host", "pid", "rank", "addresses", "port")}
                for p in own
            ]
            # A rank notes its start, and then its entry into init_process_group.
            lines = [json.dumps(note | {"confirmed": confirmed}) for confirmed in (False, True) for note in notes]
            (folder / f"{own[0].host}.jsonl").write_text("\n" + "\n".join(lines))

    def serve_ranks(self):
        threading.Thread(target=self._hand_over, daemon=True).start()
        serve(self._listeners, self._handle)

    def _handle(self, rank, connection, request):
        head, body = request
        if rank in self._silent:
            return None
        if rank in self._job.silent:  # At once: a timeout would drown what is measured.
            return b""
        if head.start[1] != "/handler/relay":
            return self._reply(rank, head, body, functools.partial(large_jobs.answer, self._job, rank))
        if rank in self._dead_relays:
            return b""
        self._orders.put((connection, json.dumps([rank, head, body.decode()]).encode()))
        return True

    def _reply(self, rank, head, body, call):
        gate = Gate(self._secret, self.process(rank))
        gate._opened -= signing.LIFETIME_S  # One gate for each request spares the memory of 100,000.
        ticket = gate.admit(head)
        if objection := gate.objection(ticket) or gate.objection_to_body(ticket, body):
            return gate.reply(ticket, *objection)
        try:
            return gate.reply(ticket, 200, call(head.start[1].removeprefix("/handler/"), json.loads(body)))
        except RankError as error:
            return gate.reply(ticket, 404, {"error": str(error), "code": error.code})

    def _hand_over(self):
        while True:
            connection, order = self._orders.get()
            with connection:
                socket.send_fds(self._to_relays, [order], [connection.fileno()])

    def serve_relays(self):
        client = Client(self._secret)

        def call(_, order):
            return relay(client, lambda ranks, _: [self.process(r) for r in sorted(ranks) if r < self._job.size], order)

        while True:
            order, (descriptor,), *_ = socket.recv_fds(self._from_server, 1 << 16, 1)
            rank, head, body = json.loads(order)
            with socket.socket(fileno=descriptor) as connection, contextlib.suppress(OSError):
                connection.sendall(self._reply(rank, Head(*head), body.encode(), call))


def run_until_stdin_closes(*servers):
    children = []
    for server in servers:
        if (pid := os.fork()) == 0:
            try:
                server()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        children.append(pid)
    try:
        print("READY", flush=True)
        sys.stdin.read()
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


@contextlib.contextmanager
def serving(module, *arguments):
    """Yields the lines that the server printed before READY."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        lines = []
        while (line := server.stdout.readline()) != "READY\n":
            assert line, "the simulated ranks did not start"
            lines.append(line.strip())
        yield lines


def simulated_job(kind, size, culprit, silent=(), dead_relays=()):
    """Registers the job `large` in DBGEXT_DIR."""
    return serving("tests.simulated_ranks", kind, size, *map(json.dumps, (culprit, list(silent), list(dead_relays))))


if __name__ == "__main__":
    size, culprit, silent, dead_relays, *_ = [*map(json.loads, sys.argv[2:]), [], []]
    kinds = {"hung": large_jobs.HungJob, "slow": large_jobs.SlowJob, "mesh": lambda size, _: MeshJob(of_about(size))}
    model = kinds[sys.argv[1]](size, culprit)
    cluster = Cluster(model, set(silent), set(dead_relays))
    cluster.register()
    run_until_stdin_closes(cluster.serve_ranks, *[cluster.serve_relays] * _RELAY_PROCESSES)
