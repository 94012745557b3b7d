"""Jobs that were not started with dbgext: torch's own debug server, and attach."""

import json
import os
import socket
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dbgext
from dbgext import DbgextError
from dbgext.cli import main
from dbgext.protocol.addresses import expand_hosts
from dbgext.sources import stack_text
from tests.cluster import cluster_of
from tests.harness import PREAMBLE, TESTS, TORCHRUN, cli, jobs_in, line_of, wait_for

SERVED = """
import ctypes, socket
from torch.distributed.debug import start_debug_server
socket.gethostname = lambda: "127.0.0.1"
dist.init_process_group("gloo")
start_debug_server(port=int(os.environ["FRONT_END"]))
for step in range(5):
    dist.all_reduce(torch.ones(8))
print("READY " + os.environ["MASTER_PORT"], flush=True)  # One write, or the ranks' words interleave.
if dist.get_rank() == 1:
    {}  # odd
dist.all_reduce(torch.ones(8))
"""


def start_served(jobs, fault):
    front_end = jobs.port()
    script = jobs.write(PREAMBLE + SERVED.format(fault))
    variables = {"FRONT_END": str(front_end), "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    job = jobs.spawn([*TORCHRUN, "--nproc-per-node", 3, script], env=variables, script=script)
    job.wait_for_log("READY", 3).wait_for_log("Frontend server started")
    store = f"127.0.0.1:{job.log.partition('READY ')[2][:5]}"
    urls = list(dbgext.connect(store).store(filter="debug_server").df["value"])
    return job, {"store": store, "front end": f"http://127.0.0.1:{front_end}", "urls": urls}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with jobs_in(tmp_path_factory.mktemp("served")) as jobs:
        yield start_served(jobs, "dist.barrier()")


@pytest.mark.parametrize("way", ["store", "front end", "urls"])
@pytest.mark.torch
def test_torchs_debug_server(way, served):
    running, targets = served
    job = dbgext.connect(targets[way])
    verdict = job.diagnose()
    assert (verdict.state, verdict.cause, verdict.culprits) == ("hung", "mismatch", [1])
    assert verdict.where[0]["line"] == line_of(running.script, "# odd")
    assert str(job.stacks()).startswith("Rank 1 is at train.py")
    assert job.stacks(ranks=0, native=True).df["function"].str.contains("c10d::Work::wait").any()
    assert list(job.collectives().df.query("mismatch")["rank"]) == [1]
    assert list(job.heatmap().df.query("state == 'mismatched'")["rank"]) == [1]
    assert list(job.call("ping").df["value"]) == ["pong"] * 3
    counters = job.counters(interval=0.1).df
    assert counters.loc[counters["counter"].str.contains("init_process_group"), "rank"].tolist() == [0, 1, 2]
    if way != "urls":
        assert job.store().joined == [0, 1, 2]


@pytest.mark.torch
def test_what_the_debug_server_cannot_or_should_not_do(served):
    job = dbgext.connect(served[1]["store"])
    for verb in (job.env, job.net, lambda: job.eval("1"), lambda: job.console(0), lambda: job.stacks(locals=True)):
        with pytest.raises(DbgextError, match="needs dbgext's agent"):
            verb()
    with pytest.raises(DbgextError, match="can crash the job"):
        job.call("torch_profile", duration=1)
    with pytest.raises(DbgextError, match="one rank of torch's debug server"):
        dbgext.connect(served[1]["urls"][0])


@pytest.mark.torch
def test_a_held_gil_does_not_use_up_the_debug_servers_threads(jobs):
    running, targets = start_served(jobs, "ctypes.PyDLL(None).sleep(3600)")
    verdict = wait_for(lambda: (v := dbgext.connect(targets["store"]).diagnose()).state == "hung" and v, "a hang")
    assert (verdict.cause, verdict.culprits) == ("gil_held", [1])
    assert verdict.where[0]["line"] == line_of(running.script, "# odd")
    for _ in range(34):
        assert dbgext.connect(targets["urls"]).stacks(ranks=1).failures == {}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dataloader_worker_stuck", ("hung", [2], "absent")),
        ("op_mismatch", ("hung", [2], "mismatch")),
        ("gil_held", ("hung", [2], "gil_held")),
        ("group_order_cycle", ("unknown", [], None)),
        ("straggler", ("healthy", [], None)),
    ],
)
@pytest.mark.torch
def test_attach(name, expected, jobs):
    job = jobs.spawn([*TORCHRUN, "--nproc-per-node", 4, TESTS / f"zoo/{name}.py"], name="found").wait_for_log("READY")
    pids = [p.pid for p in jobs.processes() if p.ppid() == job.process.pid]
    done = cli("attach", "--name", "found", *pids, env={"TEST_OWNER": str(jobs.folder)})
    assert "Attached to ranks 0-3" in done.stdout, done.stderr
    verdicts = job.verdict_when(lambda verdict: (verdict.state, verdict.culprits, verdict.cause) == expected)
    assert all(set(verdict.culprits) <= set(expected[1]) for verdict in verdicts)
    assert "stacks alone" in verdicts[-1].summary
    if name == "dataloader_worker_stuck":
        assert [place["line"] for place in verdicts[-1].where] == [19, 26]
        assert "already" in cli("attach", *pids).stdout
        assert {"torch", "MASTER_PORT", "script hash"} <= set(job.connect().env().df["name"])
        assert list(job.connect().net().df["result"]) == ["ok"]
        for verb in (["collectives"], ["eval", "1"], ["pdb"]):
            assert "dbgext run" in cli(*verb).stderr


@pytest.mark.torch
def test_attach_finds_the_ranks_itself(jobs):
    # It looks at its own network namespace only, so here it sees no job but this one.
    with cluster_of(jobs, 1) as cluster:
        command = [*TORCHRUN, "--nproc-per-node", 3, TESTS / "zoo/dataloader_worker_stuck.py"]
        jobs.spawn(cluster.on(1, command)).wait_for_log("READY")
        assert "No process of yours" in cluster.run("attach").stderr
        assert jobs.spawn(cluster.on(1, [sys.executable, "-m", "dbgext", "attach"])).finish() == 0
        assert [row["rank"] for row in cluster.json("ranks", on=1)["rows"]] == [0, 1, 2]
        assert "listens on loopback. Run dbgext on node1" in cluster.run("ranks").stderr


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        (None, "refuses"),
        (b"", "stays silent"),
        (b"SSH-2.0-x\r\n", "another protocol"),
        (b"HTTP/1.0 200 OK\r\n\r\nhi", "another protocol"),
    ],
)
def test_a_target_that_is_no_job(reply, says, capsys):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))

        def answer():
            while True:
                try:
                    connection, _ = server.accept()
                except OSError:
                    return
                with connection:
                    connection.recv(1000)
                    connection.sendall(reply)

        if reply is not None:
            server.listen()
        thread = threading.Thread(target=answer if reply else None)
        thread.start()
        status = main(["stacks", "--job", f"127.0.0.1:{server.getsockname()[1]}", "--timeout", "1"])
        if reply:
            server.shutdown(socket.SHUT_RDWR)
        thread.join()
    (message,) = capsys.readouterr().err.splitlines()
    assert status == 1
    assert says in message


@pytest.mark.parametrize("target", ["nowhere:29500", "http://nowhere:25999", "nowhere[1-2]"])
def test_a_target_that_does_not_resolve(target, no_names):
    with pytest.raises(DbgextError, match="does not resolve"):
        dbgext.connect(target)


def test_host_lists():
    assert expand_hosts("gpu[08-10,3].x,r[1-2]n[1-2],fd00::1") == [
        "gpu08.x",
        "gpu09.x",
        "gpu10.x",
        "gpu3.x",
        "r1n1",
        "r1n2",
        "r2n1",
        "r2n2",
        "fd00::1",
    ]
    for bad in ("gpu[3-1]", "gpu[1-999999]", "a[1-999]b[1-999]"):
        with pytest.raises(DbgextError):
            expand_hosts(bad)


@given(
    st.lists(
        st.sampled_from(["Thread 0x1f", 'Thread 7 (gil): "a"', '  File "a", line 3 in b', "    f (a.py:1)"]) | st.text()
    )
)
def test_any_text_parses_as_stacks(lines):
    for parse in (stack_text.from_faulthandler, stack_text.from_py_spy):
        assert all(thread["frames"] for thread in json.loads(json.dumps(parse("\n".join(lines)))))
