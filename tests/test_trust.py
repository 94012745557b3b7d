"""The locked door, on a real sidecar."""

import contextlib
import json
import os
import shutil
import socket
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from dbgext import DbgextError
from dbgext.agent import identity
from dbgext.protocol import signing
from dbgext.protocol.client import Client
from dbgext.protocol.handlers import PING, STACKS, STATUS
from dbgext.protocol.registry import Registry
from dbgext.protocol.secret import load_secret
from dbgext.protocol.wire import format_message
from dbgext.sidecar import server
from tests.harness import ROOT, jobs_in, need, need_program, wait_for
from tests.test_run import ONE_RANK, SLEEPER, start_sleeper


@pytest.fixture(scope="module")
def rank(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("trust")) as jobs:
        start_sleeper(jobs, "one")
        yield Registry(jobs.registry).processes("one")[0], load_secret(jobs.registry)


def status_of(process, request):
    with socket.create_connection(("127.0.0.1", process.port), timeout=10) as connection:
        connection.sendall(request)
        return int(connection.recv(12)[9:])


def signed(process, secret, /, path="/handler/ping", body=b"{}", **changes):
    envelope = {"job": process.job, "attempt": process.attempt, "ranks": "0", "process": process.address_label}
    envelope |= {"nonce": str(time.monotonic_ns()), "expires": time.time() + signing.LIFETIME_S} | changes
    return format_message(f"POST {path} HTTP/1.1", signing.seal(secret, f"request POST {path}", envelope, body), body)


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
@pytest.mark.parametrize("path", ["/", "/handler/", "/handler/ping", "/handler/eval", "/nothing"])
def test_an_unsigned_request_gets_401(method, path, rank):
    assert status_of(rank[0], format_message(f"{method} {path} HTTP/1.1", {}, b"x" * 70_000)) == 401


def test_a_request_works_once_and_only_as_it_was_signed(rank):
    process, secret = rank
    request = signed(process, secret)
    assert secret not in request
    assert status_of(process, request.replace(b"/ping", b"/status")) == 401
    assert status_of(process, signed(process, secret).replace(b"{}", b"[]")) == 401
    assert [status_of(process, request) for _ in range(2)] == [200, 401]
    assert status_of(process, signed(process, b"another secret of some length")) == 401


@pytest.mark.parametrize(
    "change", [{"job": "two"}, {"attempt": "1"}, {"ranks": "1"}, {"process": "x/1"}, {"expires": 1}, {"expires": 1e12}]
)
def test_a_request_for_another_target_or_time_is_refused(change, rank):
    assert status_of(rank[0], signed(*rank, **change)) == 401


def test_oversized_requests_and_idle_strangers_do_not_keep_a_client_out(rank):
    process, secret = rank
    assert status_of(process, signed(process, secret).replace(b"Length: 2", b"Length: 99999999")) == 413
    assert status_of(process, b"GET /" + b"x" * 20_000) == 401
    strangers = [socket.create_connection(("127.0.0.1", process.port)) for _ in range(300)]
    try:
        assert Client(secret).ask([process], PING({}), 5).answers
    finally:
        for stranger in strangers:
            stranger.close()


def test_a_recorded_request_works_on_no_other_rank_and_no_later_sidecar(jobs):
    for number in "01":
        start_sleeper(jobs, "one", {"RANK": number, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"})
    registry, secret = Registry(jobs.registry), load_secret(jobs.registry)
    first, second = wait_for(lambda: len(found := registry.processes("one")) == 2 and found, "both ranks")
    request = signed(first, secret)
    assert [status_of(process, request) for process in (second, first)] == [401, 200]
    killed = jobs.sidecars()
    for sidecar in killed:
        sidecar.kill()
    wait_for(lambda: not set(killed) & set(jobs.sidecars()), "the sidecars to end")
    wait_for(lambda: len(Client(secret).ask(registry.processes("one"), PING({}), 5).answers) == 2, "new sidecars")
    assert status_of(registry.processes("one")[0], request) == 401


def test_slow_strangers_are_dropped_and_cost_little_while_a_client_is_served(jobs):
    start_sleeper(jobs, "one")
    process, secret = Registry(jobs.registry).processes("one")[0], load_secret(jobs.registry)
    (sidecar,) = wait_for(lambda: len(found := jobs.sidecars()) == 1 and found, "the sidecar")
    memory, descriptors = sidecar.memory_info().rss, sidecar.num_fds()
    recorded = signed(process, secret)
    assert status_of(process, recorded) == 200
    # The signature does not cover the length, so a recorded head can announce a body of any size.
    openings = [b"", b"POST /" + b"x" * 15_000, recorded.replace(b"Length: 2", b"Length: 1000000") + b"x" * 900_000]
    with contextlib.ExitStack() as stack:
        strangers = []
        for opening in openings * 100:
            strangers.append(stack.enter_context(socket.create_connection(("127.0.0.1", process.port), timeout=10)))
            with contextlib.suppress(OSError):
                strangers[-1].sendall(opening)

        def all_are_dropped():
            for dripping in strangers[1::3]:
                with contextlib.suppress(OSError):
                    dripping.send(b"x")
            assert Client(secret).ask([process], PING({}), 10).answers
            assert sidecar.memory_info().rss - memory < 12e6
            assert sidecar.num_fds() <= descriptors + server.MAX_READING + 2
            return sidecar.num_fds() <= descriptors + 1

        wait_for(all_are_dropped, "the strangers to be dropped", timeout=3 * server.READ_TIMEOUT_S)


def test_two_users_on_one_host(jobs):
    need(os.geteuid() == 0, "root, to act as two users")
    python = need_program("/usr/bin/python3")  # Ours may be in root's home.
    with tempfile.TemporaryDirectory() as name:
        (shared := Path(name)).chmod(0o777)
        shutil.copytree(ROOT / "dbgext", shared / "dbgext")

        def as_user(number, *arguments):
            popen = {"user": 61000 + number, "group": 61000 + number, "extra_groups": [], "cwd": shared}
            return jobs.spawn([python, *arguments], env=ONE_RANK | {"DBGEXT_DIR": f"{shared}/{number}"}, **popen)

        started = [as_user(number, "-m", "dbgext", "run", "--name", "J", python, "-c", SLEEPER) for number in (1, 2)]
        registries = [Registry(shared / number) for number in "12"]
        ranks = [wait_for(lambda own=own: own.processes("J"), lambda: started[0].log)[0] for own in registries]
        clients = [Client(load_secret(registry.folder)) for registry in registries]
        answered = [[bool(client.ask([rank], STACKS({}), 10).answers) for rank in ranks] for client in clients]
        assert answered == [[True, False], [False, True]]

        # The agent's sockets have no name, so the only way to them is through /proc.
        channels = psutil.Process(ranks[0].pid).net_connections("all")
        assert {(channel.family, channel.laddr) for channel in channels} == {(socket.AF_UNIX, "")}
        paths = [f"/proc/{ranks[0].pid}/{entry}" for entry in (*(f"fd/{each.fd}" for each in channels), "environ")]
        paths += [shared / "1/key", shared / "1/jobs/J", *shared.glob("1/jobs/J/*")]
        for path in paths:
            other = as_user(2, "-c", f"import os; os.open({str(path)!r}, os.O_RDONLY)")
            assert (other.finish(), "PermissionError" in other.log) == (1, True)
        assert [job.log for job in started] == ["READY\n"] * 2
        jobs.kill()
        jobs.wait_until_gone()


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_client_with_another_clock_gets_through(skew, rank, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    assert Client(rank[1]).ask([rank[0]], PING({}), 5).failures == {}


def reply_to(process, request):
    with socket.create_connection(("127.0.0.1", process.port), timeout=10) as connection:
        connection.sendall(request)
        return b"".join(iter(lambda: connection.recv(65536), b""))


@pytest.mark.parametrize("forgery", ["unsigned", "recorded", "changed"])
def test_a_forged_reply_is_not_believed(forgery, rank):
    process, secret = rank
    forge = {
        "unsigned": lambda _: format_message("HTTP/1.1 200 OK", {}, json.dumps({"status": {}}).encode()),
        "recorded": lambda _: reply_to(process, signed(process, secret, "/handler/status")),
        "changed": lambda request: reply_to(process, request).replace(b"running", b"stopped"),
    }[forgery]
    with socket.create_server(("127.0.0.1", 0)) as impostor:

        def answer():
            with impostor.accept()[0] as connection:
                connection.sendall(forge(connection.recv(65536)))

        (thread := threading.Thread(target=answer)).start()
        replies = Client(secret).ask([replace(process, port=impostor.getsockname()[1])], STATUS({}), 10)
        thread.join()
    assert replies.answers == []
    assert "without the key" in replies.failures[0].text


def test_a_job_on_one_host_listens_on_loopback(rank):
    assert rank[0].addresses == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MASTER_ADDR": "127.0.0.1"}, True),
        ({"MASTER_ADDR": "localhost"}, True),
        ({"MASTER_ADDR": "node1", "LOCAL_WORLD_SIZE": "8"}, True),
        ({"MASTER_ADDR": "node1", "LOCAL_WORLD_SIZE": "4"}, False),
        ({"MASTER_ADDR": "127.example.org"}, False),
    ],
)
def test_when_a_job_is_known_to_have_one_host(variables, expected):
    assert identity.Identity(variables, 1, 0, "train.py", 0, 8).has_one_host() is expected


def test_racing_ranks_get_one_private_key(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(load_secret, [tmp_path / "state"] * 64))) == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")] == [0o700, 0o600]
    (tmp_path / "state/key").chmod(0o644)
    with pytest.raises(DbgextError, match="Other users can read"):
        load_secret(tmp_path / "state")


def test_the_token_wins_over_the_key(tmp_path, monkeypatch):
    load_secret(tmp_path)
    monkeypatch.setenv("DBGEXT_TOKEN", "sixteen or more characters")
    assert load_secret(tmp_path) == b"sixteen or more characters"
