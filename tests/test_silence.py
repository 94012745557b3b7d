"""An agent can fall silent for reasons that are no fault of its rank."""

import ctypes
import socket

import pytest

from dbgext.protocol import channel
from dbgext.sidecar.agent_link import AgentLink
from dbgext.sidecar.history import History, bare_beat
from tests.harness import wait_for

WAITING_FOR_RANK_2 = """
import ctypes, threading
hold_gil = ctypes.PyDLL(None).sleep
dist.init_process_group("gloo")
for _ in range(5):
    dist.barrier()
if dist.get_rank() == 1:
    {}
if dist.get_rank() == 2:
    print("READY", flush=True)
    time.sleep(3600)
dist.barrier()
"""
WAITING_FOR_RANK_1 = """
import ctypes
may_go = False
dist.init_process_group("gloo")
for _ in range(5):
    dist.barrier()
if dist.get_rank() == 1:
    {}
    ctypes.PyDLL(None).sleep(3600)
dist.barrier()
"""
# A real dump takes seconds only from a ring that takes a minute to fill.
SLOW_DUMP = (
    "c10d = torch._C._distributed_c10d; dump = c10d._dump_fr_trace; "
    "c10d._dump_fr_trace = lambda *args: (hold_gil({}), dump(*args))[1]"
)
HOLD_ON_REQUEST = """def hold():
        while not os.path.exists("hold"):
            time.sleep(0.05)
        hold_gil(3600)
    threading.Thread(target=hold, daemon=True).start()"""


def state_of_rank_1(job):
    return job.connect().ranks().df["state"][1]


@pytest.mark.torch
def test_a_long_dump_is_waited_for_and_accuses_nobody(jobs):
    job = jobs.start(WAITING_FOR_RANK_2.format(SLOW_DUMP.format(2)), 3)
    verdict = job.wait_until_hung()
    assert (verdict.culprits, verdict.cause, len(verdict.findings)) == ([2], "absent", 1)
    assert job.connect().collectives().failures == {}


@pytest.mark.torch
def test_a_dump_that_never_ends_leaves_the_sidecar_answering(jobs):
    job = jobs.start(WAITING_FOR_RANK_2.format(SLOW_DUMP.format(3600)), 3).wait_for_log("READY")
    wait_for(lambda: set(job.connect().ranks().df["state"]) == {"running"}, "all ranks")
    failures = job.connect().collectives().failures
    assert list(failures) == [1]
    assert "held the GIL" in failures[1]


@pytest.mark.torch
def test_a_rank_that_falls_silent_while_it_waits_is_not_blamed(jobs):
    job = jobs.start(WAITING_FOR_RANK_2.format(HOLD_ON_REQUEST), 3)
    job.wait_until_hung()
    (jobs.folder / "hold").touch()
    wait_for(lambda: state_of_rank_1(job) == "gil_held", "rank 1 to fall silent")
    verdict = job.connect().diagnose()
    assert (verdict.state, verdict.culprits, verdict.cause) == ("hung", [2], "absent")
    assert "rank 1" in str(verdict)


def verdict_on_silent_rank_1(job):
    wait_for(lambda: state_of_rank_1(job) == "gil_held", "rank 1 to fall silent")
    return job.verdict_when(lambda verdict: verdict.state != "unknown")[-1]


@pytest.mark.torch
def test_a_rank_that_falls_silent_as_its_breakpoint_ends_is_paused_no_longer(jobs):
    job = jobs.start(WAITING_FOR_RANK_1.format("breakpoint()"), options=["--hold", "2"])
    verdict = verdict_on_silent_rank_1(job.wait_for_log("Connect with"))
    assert (verdict.state, verdict.culprits, verdict.cause) == ("hung", [1], "gil_held"), verdict.summary


def test_a_late_heartbeat_does_not_bring_back_a_pause():
    history, in_the_pause = History(), bare_beat(1) | {"paused": "breakpoint", "pause_changes": 0}
    history.note(in_the_pause)
    history.note_pause_change({"paused": None, "number": 1})
    history.note(in_the_pause)
    assert history.last_beat["paused"] is None


@pytest.mark.torch
def test_a_rank_that_falls_silent_as_a_console_lets_it_go_is_paused_no_longer(jobs):
    job = jobs.start(WAITING_FOR_RANK_1.format("print('READY')\n    while not may_go: pass"))
    with job.wait_for_log("READY").connect().console(1) as pdb:
        pdb.run("may_go = True")
        assert state_of_rank_1(job) == "paused"
        pdb.send("continue")
        verdict = verdict_on_silent_rank_1(job)
        jobs.kill()
    assert (verdict.state, verdict.culprits, verdict.cause) == ("hung", [1], "gil_held")


def test_time_in_which_the_sidecar_could_not_listen_is_no_silence():
    sidecar, agent = socket.socketpair()
    with sidecar:
        link = AgentLink(sidecar)
        with agent:
            link.start(on_event=print, on_beat=print, on_garbage=print)
            assert channel.receive(agent)[0]["handler"] == "beat"
            ctypes.PyDLL(None).usleep(1_200_000)
            assert not link.is_silent()
            wait_for(link.is_silent, "silence")
        assert link.ended.wait(30)
