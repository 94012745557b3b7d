"""Relays, the registry's index and the fan-out, on simulated ranks; one port and relays, on real ones."""

import contextlib
import os
import resource
import socket
import subprocess

import pytest

import dbgext
from dbgext.protocol import fanout, registry, relaying
from dbgext.protocol.client import Client
from dbgext.protocol.failures import INTERRUPTED
from dbgext.protocol.handlers import RELAY
from dbgext.protocol.ranksets import pack_members
from dbgext.protocol.secret import load_secret, state_folder
from tests.cluster import cluster_of
from tests.harness import need_program, wait_for
from tests.simulated_ranks import simulated_job
from tests.test_networks import ONE_SLEEPS

SIZE, CULPRIT = 600, 333


@pytest.fixture
def requests_made(monkeypatch):
    """The handler of each request that this process sends."""
    made, build = [], Client._build
    monkeypatch.setattr(Client, "_build", lambda self, p, name, *rest: made.append(name) or build(self, p, name, *rest))
    return made


def test_the_client_asks_few_ranks_of_a_large_job(jobs, requests_made):
    with simulated_job("hung", SIZE, CULPRIT):
        job = dbgext.connect("large")
        stacks = job.stacks()
        assert str(stacks).startswith("Rank 333 is at data.py:77; ranks 0-332,334-599 are at train.py:340.")
        assert requests_made.count("detail") == 2
        assert len(requests_made) < SIZE / 10
        assert stacks.df.groupby("rank")[["host", "pid"]].first().loc[599].tolist() == ["node00074", 1599]

        verdict = job.diagnose()
        assert (verdict.state, verdict.cause, verdict.culprits, verdict.failures) == ("hung", "absent", [CULPRIT], {})
        assert verdict.where[0]["line"] == 77
        heatmap = job.heatmap()
        assert [line.split()[1] for line in str(heatmap).splitlines() if line.startswith("rank")] == [
            *("333", "328-332,334-335", "0-327,336-599")
        ]
        assert len(job.heatmap(ranks="0-9").figure.data[0].z) == 10
        assert "missing on rank 333" in str(collectives := job.collectives())
        assert "Name ranks with --ranks" in str(collectives)


def test_dead_relays_make_no_rank_look_silent(jobs):
    # Rank 0 does not even answer a ping. Rank 24 does, and then drops the order.
    with simulated_job("hung", SIZE, CULPRIT, silent=[0, 100], dead_relays=[24]):
        stacks = dbgext.connect("large", timeout=4).stacks()
    assert set(stacks.failures) == {0, 100}
    assert set(stacks.df["rank"]) == set(range(SIZE)) - {0, 100}


@pytest.mark.parametrize("culprit", [CULPRIT, None])
def test_a_straggler_among_many_ranks(culprit, jobs):
    with simulated_job("slow", SIZE, culprit):
        verdict = dbgext.connect("large", timeout=30).diagnose()
    assert (verdict.state, verdict.culprits) == (("slow", [culprit]) if culprit else ("healthy", []))


def test_discovery_reads_only_the_files_that_have_grown(jobs, monkeypatch):
    with simulated_job("hung", SIZE, CULPRIT):
        known = registry.Registry(state_folder())
    first = known.processes("large")
    read, notes = [], registry._notes
    monkeypatch.setattr(registry, "_notes", lambda path: read.append(path.name) or notes(path))
    assert (known.processes("large"), read) == (first, [])
    first[9].exit = {"time": 2.0, "status": 1, "exception": None}
    known.note(first[9])
    assert (known.processes("large"), read) == (first, ["node00001.jsonl"])
    (state_folder() / "jobs/large/index.json").write_text('{"version": 1, "fields": [')
    assert known.processes("large") == first


def test_silent_ranks_leave_room_for_the_others_within_the_descriptor_limit(monkeypatch):
    monkeypatch.setattr(fanout, "MAX_FRESH", 10)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as silent, contextlib.ExitStack() as restore:
        restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 10, limits[1]))
        lowered, sent, sent_by_first_timeout = resource.getrlimit(resource.RLIMIT_NOFILE), [], []
        request = fanout.Request(["127.0.0.1"], silent.getsockname()[1], lambda: sent.append(1) or b"GET / \r\n\r\n")
        fanout.stream([request] * 60, 2, lambda _, outcome: sent_by_first_timeout.append((len(sent), outcome)))
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == lowered
    assert sent_by_first_timeout[0][0] > 10
    assert [outcome.text for _, outcome in sent_by_first_timeout] == ["no answer in 2 s"] * 60


def test_an_interrupt_returns_what_has_come(jobs, monkeypatch):
    monkeypatch.setenv("DBGEXT_DIRECT_RANKS", str(SIZE))

    @contextlib.contextmanager
    def interrupting(_noun):
        def progress(done, total):
            if done == total - 1:
                raise KeyboardInterrupt

        yield progress

    monkeypatch.setattr("dbgext.gathering.asking.showing_progress", interrupting)
    with simulated_job("hung", 16, 3, silent=[5]):
        stacks = dbgext.connect("large", timeout=60).stacks()
    assert stacks.failures == {5: INTERRUPTED.text}
    assert stacks.is_interrupted
    assert stacks.df["rank"].nunique() == 15


@pytest.mark.torch
def test_a_relay_forwards_only_to_its_own_jobs_ranks(jobs):
    source = "dist.init_process_group('gloo'); print('READY', flush=True); time.sleep(3600)"
    running = [jobs.start(source, count).wait_for_log("READY", count) for count in (2, 3)]
    known = registry.Registry(state_folder())
    wait_for(lambda: [len(known.processes(job.name)) for job in running] == [2, 3], "both jobs to register")
    ours, client = known.processes(running[0].name), Client(load_secret(state_folder()))
    order = {"handler": "ping", "params": {}, "each_timeout": 5, "ranks": pack_members([1, 2]), "hosts": None}
    (answer,) = client.ask(ours[:1], RELAY(order), 10).answers
    assert [(rank, pid) for rank, _, pid, *_ in answer.body["answers"]] == [(1, ours[1].pid)]
    assert "does not relay" in client.ask(ours[:1], RELAY(order | {"handler": "relay"}), 10).failures[0].text
    assert "refused the key" in Client(b"another secret, long enough").ask(ours[:1], RELAY(order), 10).failures[0].text

    via = f"127.0.0.1:{ours[0].port}"
    with pytest.raises(dbgext.DbgextError, match="leads to the job job0, not to job1"):
        dbgext.connect(running[1].name, via=via)
    job = dbgext.connect(via=via)
    assert list(job.eval("os.getpid()").df["value"]) == [process.pid for process in ours]
    jobs.kill()
    jobs.wait_until_gone()
    with pytest.raises(dbgext.DbgextError, match="Forward the port to another rank"):
        job.stacks()


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(dbgext.DbgextError, match="like localhost:9740"):
        dbgext.connect(via="node1")
    monkeypatch.setenv("DBGEXT_DIRECT_RANKS", "many")
    with pytest.raises(dbgext.DbgextError, match="a number of ranks"):
        relaying.most_direct()


@pytest.mark.torch
def test_a_whole_job_through_one_port_of_ssh(jobs):
    sshd, key = need_program("sshd"), jobs.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key], check=True)
    os.makedirs("/run/sshd", exist_ok=True)
    with cluster_of(jobs, 2) as cluster, contextlib.ExitStack() as cleanup:
        for host in (1, 2):
            cluster.firewall(host, "ip saddr { 10.1.0.3, 10.2.0.3 } tcp dport != 22 drop")
        # With these, the one sidecar needs relays of its own.
        ranks = cluster.start(ONE_SLEEPS, [1, 2, 2], own_folders=True, env={"DBGEXT_DIRECT_RANKS": "1"})
        options = [f"-oAuthorizedKeysFile={key}.pub", "-oStrictModes=no", "-oPidFile=none", "-oUsePAM=yes"]
        server = jobs.spawn(cluster.on(1, [sshd, "-D", "-e", "-f", os.devnull, "-h", key, *options]))
        cleanup.callback(server.process.kill)  # It overwrites the environment that marks it as ours.
        server.wait_for_log("listening")
        options = ["-F", os.devnull, "-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}", "-i", key]
        tunnel = ["ssh", "-v", "-N", *options, "-L", "5000:127.0.0.1:9740", "node1"]
        jobs.spawn(cluster.on(cluster.login, tunnel)).wait_for_log("Local forwarding listening")
        for rank in ranks:
            rank.wait_for_log("UP")

        def run(*arguments):
            return cluster.run(*arguments, "--via", "127.0.0.1:5000", own_folder=True)

        text = wait_for(
            lambda: "wait for rank 1" in (out := run("diagnose").stdout) and out, lambda: run("diagnose"), 40
        )
        assert "Next: dbgext pdb --via 127.0.0.1:5000 --ranks 0-1" in text
        assert "'1'" in run("pdb", "--rank", "1", "-c", "p os.environ['RANK']").stdout
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DBGEXT_DIRECT_RANKS", "1")
            assert "all other ranks wait for rank 1" in run("diagnose").stdout
