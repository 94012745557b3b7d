"""A scheduler kills the sidecars too, so a killed run notes no exits. From another host, it looks alive for ever."""

import json
import os
import sys
import time

import pytest

import dbgext
from dbgext.launching.pruning import prune
from dbgext.protocol.process import Process
from dbgext.protocol.registry import Registry
from tests.harness import DBGEXT, cli, wait_for
from tests.test_run import ONE_RANK, SLEEPER, start_sleeper

DAY_S = 86400


def start_ranks(jobs, ranks):
    """Each from a launch of its own, as on as many hosts."""
    for rank in ranks:
        variables = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "SLURM_JOB_ID": "7"}
        job = jobs.spawn([*DBGEXT, "run", "--name", "J", "--", sys.executable, "-c", SLEEPER], env=variables)
        job.wait_for_log("READY")
        wait_for(lambda pid=job.process.pid: f'"pid": {pid},' in notes(jobs), "the rank to register")
        yield job.process.pid


def notes(jobs):
    return "".join(path.read_text() for path in jobs.registry.glob("jobs/*/*.jsonl"))


def change_notes(jobs, age=0.0, **changes):
    for path in jobs.registry.glob("jobs/*/*.jsonl"):
        records = [json.loads(line) | changes for line in path.read_text().split("\n") if line]
        path.write_text("\n".join(map(json.dumps, records)))
        os.utime(path, (time.time() - age,) * 2)


def move_to_another_host(jobs, age=0.0):
    """What tells a client that it cannot look the pids up."""
    change_notes(jobs, age, pid_namespace="far")


@pytest.mark.parametrize("restarted", [(0, 1, 2), (0, 2), (0, 1)], ids=str)
def test_a_killed_run_does_not_hide_the_next_of_its_name(restarted, jobs):
    list(start_ranks(jobs, range(3)))
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    pids = list(start_ranks(jobs, restarted))
    move_to_another_host(jobs)
    ranks = dbgext.connect().ranks().df
    assert list(ranks["state"]) == ["running" if rank in restarted else "missing" for rank in range(3)]
    assert list(ranks["pid"].dropna()) == pids
    if len(restarted) == 3:
        assert [process.pid for process in Registry(jobs.registry).processes("J")] == pids
        assert dbgext.connect().diagnose().state == "healthy"


def give_ports_to_a_stranger(jobs):
    """All that is noted so far now points at a sidecar with another key, as another user's would have."""
    theirs = jobs.folder / "theirs"
    stranger = [*DBGEXT, "run", "--name", "S", "--", sys.executable, "-c", SLEEPER]
    jobs.spawn(stranger, env=ONE_RANK | {"DBGEXT_DIR": str(theirs)})
    port = wait_for(lambda: Registry(theirs).processes("S"), "the stranger to register")[0].port
    change_notes(jobs, port=port)


def test_a_stranger_on_its_ports_does_not_revive_a_killed_run(jobs):
    list(start_ranks(jobs, range(3)))
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    give_ports_to_a_stranger(jobs)
    list(start_ranks(jobs, [0, 1]))
    move_to_another_host(jobs)
    assert list(dbgext.connect().ranks().df["state"]) == ["running", "running", "missing"]


@pytest.mark.parametrize("renews", [True, False])
def test_another_key_on_its_port_keeps_an_old_job_only_if_its_notes_cannot_tell(renews, jobs):
    start_sleeper(jobs, "J")
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    give_ports_to_a_stranger(jobs)
    change_notes(jobs, renews_note=renews)
    move_to_another_host(jobs, age=8 * DAY_S)
    registry = Registry(jobs.registry)
    prune(registry)
    assert registry.names() == ([] if renews else ["J"])


def test_two_live_processes_that_claim_one_rank_both_stay(jobs):
    pids = list(start_ranks(jobs, [0, 1, 1]))
    move_to_another_host(jobs)
    assert list(dbgext.connect().ranks().df["pid"].dropna()) == [pids[0], *sorted(pids[1:])]


def test_killed_jobs_of_other_hosts_are_pruned_and_live_ones_are_not(jobs):
    start_sleeper(jobs, "killed")
    jobs.kill(with_sidecars=True)
    jobs.wait_until_gone()
    start_sleeper(jobs, "live")
    registry = Registry(jobs.registry)
    for days, kept in ((6, ["killed", "live"]), (8, ["live"])):
        move_to_another_host(jobs, age=days * DAY_S)
        assert cli("run", "--", "true").returncode == 0
        assert registry.names() == kept


@pytest.mark.parametrize(("renews", "days", "is_kept"), [(True, 8, False), (False, 8, True), (False, 100, False)])
def test_a_job_on_the_loopback_of_another_host_is_judged_by_its_notes(renews, days, is_kept, jobs):
    registry = Registry(jobs.registry)
    far = {"net_namespace": "far", "addresses": ["127.0.0.1"], "renews_note": renews}
    registry.note(Process("J", "", "launch", "0", "far", 1, 0, 1, **far))
    move_to_another_host(jobs, age=days * DAY_S)
    prune(registry)
    assert registry.names() == ["J"] * is_kept
