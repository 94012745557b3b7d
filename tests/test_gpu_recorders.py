"""Reading what NCCL jobs record, and leaving their CUDA graphs alone. The device's side is a stand-in throughout."""

import contextlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import dbgext
from dbgext import DbgextError
from dbgext.agent import calls, captures, timeouts, torch_api
from dbgext.protocol import handlers
from dbgext.sources.dumps import DumpSource
from tests.harness import PREAMBLE, TORCHRUN, line_of, wait_for
from tests.simulation import Call, Run, write

# As torch 2.14 records them on emulated GPUs: name, collective_seq_id, p2p_seq_id, and whether it has retired.
FINISHED_BATCHES = [
    ("send 0->1", 1, 1, False),
    ("coalesced", 1, 1, True),
    ("send 0->1", 1, 2, False),
    ("send 0->1", 1, 2, False),
    ("coalesced", 1, 2, True),
    ("_broadcast_oop", 2, 2, False),
    ("_broadcast_oop", 2, 2, False),
    ("ALLGATHER_coalesced", 2, 2, True),
]


@pytest.mark.parametrize(
    ("in_flight", "seconds_left"),
    [
        ([], None),
        ([("send 0->1", 2, 3, False)], 590),
        ([("all_reduce", 3, 2, False)], 590),
        ([("send 0->1", 2, 3, False), ("coalesced", 2, 3, False)], 590),
    ],
)
def test_the_consoles_deadline_ignores_the_inner_entries_of_finished_batches(in_flight, seconds_left, monkeypatch):
    now = time.time()
    entries = [
        {
            "process_group": ["0", "default_pg"],
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": collective,
            "p2p_seq_id": transfer,
            "retired": retired,
            "state": "completed" if retired else "scheduled",
            "time_created_ns": (now - age) * 1e9,
            "timeout_ms": 600_000,
        }
        for age, rows in ((3600, FINISHED_BATCHES), (10, in_flight))
        for name, collective, transfer, retired in rows
    ]
    monkeypatch.setattr(torch_api, "entries_by_recorder", lambda with_devices: [entries])
    monkeypatch.setattr(torch_api, "groups", dict)
    monkeypatch.setattr(calls, "transfers", lambda _: [])
    monkeypatch.setattr(timeouts, "_held_since", now)
    assert timeouts._seconds_left() == pytest.approx(seconds_left, abs=5)


# torch's own CUDAGraph, over a native base that does nothing. Device dumps leave a line.
CAPTURING = """
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(torch.tensor(0.01).item())
def device_dump(plain):
    return lambda: print("DEVICE DUMP", flush=True) or plain()
native, base = torch._C._distributed_c10d, torch.cuda.CUDAGraph.__base__
native._dump_nccl_trace = device_dump(native._dump_fr_trace)
native._dump_nccl_trace_json = device_dump(native._dump_fr_trace_json)
for name in ("__init__", "capture_begin", "capture_end", "capture_end_pre", "capture_end_post", "instantiate"):
    setattr(base, name, lambda *_, **__: None)
dist.init_process_group("gloo")
torch.cuda.is_initialized = lambda: True
base.__new__ = lambda kind, *_: object.__new__(kind)
graph = torch.cuda.CUDAGraph()
graph.capture_begin()
print("CAPTURING", flush=True)
wait_for("end")
graph.capture_end()
print("CAPTURED", flush=True)
wait_for("never")
"""


@pytest.mark.torch
def test_neither_dumps_nor_the_profiler_touch_the_device_during_a_capture(jobs):
    running = jobs.start(CAPTURING, 1).wait_for_log("CAPTURING")
    job = running.connect()
    assert "capturing a CUDA graph" in job.collectives().failures[0]
    assert "capturing a CUDA graph" in job.profile(duration=0.1, timeout=2).failures[0]
    with job.console(0) as console:
        assert "42" in console.run("p 6 * 7")
    assert "DEVICE DUMP" not in running.log
    jobs.write("", "end")
    running.wait_for_log("CAPTURED")
    assert job.collectives().failures == {}
    assert "DEVICE DUMP" in running.log


def test_a_capture_waits_for_a_dump_that_has_begun(monkeypatch):
    class Graph:
        def capture_begin(self):
            happened.append("capture")

    monkeypatch.setattr(captures, "_has_begun_one", False)
    monkeypatch.setattr(captures, "_capturing", set())
    captures.watch(SimpleNamespace(CUDAGraph=Graph))
    happened, job = [], threading.Thread(target=Graph().capture_begin)
    with captures.none_beginning():
        job.start()
        wait_for(captures.is_under_way, "the job to come to its capture")
        happened.append("end of dump")
    job.join()
    assert happened == ["end of dump", "capture"]


@pytest.mark.parametrize(
    ("teardown", "says", "asks_for_the_gpu"),
    [("0", "CUPTI stays attached", True), ("1", "the GPU is left out", False)],
)
@pytest.mark.torch
def test_a_profile_says_that_cupti_stays_and_never_tears_it_down_under_graphs(teardown, says, asks_for_the_gpu, jobs):
    jobs.write("", "end")
    running = jobs.start(CAPTURING, 1, env={"TEARDOWN_CUPTI": teardown}).wait_for_log("CAPTURED")
    assert says in str(running.connect().profile(duration=0.2))
    assert ("CUDA is not available" in running.log) is asks_for_the_gpu


@contextlib.contextmanager
def debug_server(answer):
    """One rank's server. `answer(path)` gives a dump, or None for a handler that it lacks."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path.removeprefix("/handler/"))
            dump = answer(asked[-1])
            body = json.dumps(dump).encode()
            self.send_response(404 if dump is None else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield dbgext.connect([f"http://127.0.0.1:{server.server_port}"]), asked
        finally:
            server.shutdown()
            thread.join()


def dump_of(times, backend):
    return Run([[0]], {0: [Call(0, "all_reduce")] * times}).dumps(backend=backend)[0]


@pytest.mark.parametrize("backend", ["nccl", "nccl2", "nccl-lazy"])
def test_the_debug_server_is_asked_for_each_backends_recorder(backend):
    def answer(path):
        if path == f"fr_trace_json?backend={backend}":
            return dump_of(3, backend)
        return {} if path.startswith("fr_trace_json") else None

    with debug_server(answer) as (job, _):
        assert job.collectives(raw=True).df["profiling_name"].tolist() == [f"{backend}:all_reduce"] * 3


@pytest.mark.parametrize("backend", ["gloo", "nccl2"])
def test_a_debug_server_with_one_recorder_is_not_counted_twice_nor_asked_again(backend):
    with debug_server(lambda path: dump_of(3, backend) if path.startswith("fr_trace") else None) as (job, asked):
        assert [len(job.collectives(raw=True).df) for _ in range(2)] == [3, 3]
        assert sum("backend=" in path for path in asked) == 1


def test_polling_a_debug_server_queries_no_event_of_a_rank_that_moves():
    steps = 1

    def answer(path):
        if path.startswith("dump_nccl_trace_json"):
            return dump_of(steps, "nccl") | ({"entries": []} if path.endswith("includecollectives=false") else {})
        return {}

    with debug_server(answer) as (job, asked):
        job.ranks()
        asked.clear()
        steps = 2
        assert job.ranks().df["progress"][0] == 2
        assert "dump_nccl_trace_json" not in asked
        job.ranks()
        assert "dump_nccl_trace_json" in asked


PERIODIC = """
import socket
from torch.distributed.debug import start_debug_server
socket.gethostname = lambda: "127.0.0.1"
dist.init_process_group("gloo")
start_debug_server(port=int(os.environ["FRONT_END"]), dump_dir="dumps", dump_interval=1, enabled_dumps={"stacks"})
if dist.get_rank() == 1:
    time.sleep(3600)  # odd
dist.barrier()  # waits
"""


@pytest.mark.torch
def test_the_debug_servers_periodic_stacks_are_read(jobs):
    script, folder = jobs.write(PREAMBLE + PERIODIC), jobs.folder / "dumps"
    jobs.spawn([*TORCHRUN, "--nproc-per-node", 2, script], env={"FRONT_END": str(jobs.port())})
    expected = [line_of(script, "# waits"), line_of(script, "# odd")]

    def has_the_lines():
        with contextlib.suppress(DbgextError):  # No file yet.
            return dbgext.connect(folder).stacks().df.query("own")["line"].tolist() == expected

    wait_for(lambda: folder.exists() and has_the_lines(), "a file with both ranks at their lines")


def write_stacks(folder, when, *lines):
    """In torch's format. A rank without a line has not answered."""
    stack = 'Thread 0x00007f0000000001 (most recent call first):\n  File "/app/train.py", line {} in step\n'
    sections = [
        f"=== Rank {rank}: http://node:1/handler/dump_traceback? ===\n{stack.format(line) if line else 'Error: 503'}"
        for rank, line in enumerate(lines)
    ]
    (folder / f"stacks_{when}.txt").write_text("\n".join(sections))


def test_the_newest_periodic_file_with_stacks_speaks_for_all_ranks(tmp_path):
    write_stacks(tmp_path, "20260101_100000", 1, 2)
    write_stacks(tmp_path, "20260101_100100", 3, None)
    write_stacks(tmp_path, "20260101_100200", None, None)
    write_stacks(tmp_path, "20269999_999999", 5, 6)
    stacks = dbgext.connect(tmp_path).stacks()
    assert stacks.df["line"].tolist() == [3]
    assert "Error: 503" in stacks.failures[1]
    assert "as of 2026-01-01 10:01:00" in str(stacks)


@pytest.mark.parametrize(("when", "is_current"), [("20250101_000000", False), ("20260101_000000", True)])
def test_a_verdict_gets_periodic_stacks_only_from_after_the_last_operation(when, is_current, tmp_path):
    write(tmp_path, Run([[0, 1]], {0: [Call(0, "barrier")] * 2, 1: [Call(0, "barrier")]}).dumps())  # October 2025.
    write_stacks(tmp_path, when, 10, 77)
    os.utime(tmp_path / f"stacks_{when}.txt", (0, 1_800_000_000))
    answers = DumpSource(str(tmp_path)).ask(handlers.LOOK({}), None, 1).answers
    assert ["stacks" in answer.body for answer in answers] == [is_current] * 2
    verdict = dbgext.connect(tmp_path).diagnose()
    assert verdict.culprits == [1]
    assert (77 in [place["line"] for place in verdict.where]) is is_current
