"""A fault in one part of dbgext is told as that. It blames no rank and no file, and ends nothing else."""

import gc
import signal
import socket
import sys
import threading
from types import SimpleNamespace

import pytest

import dbgext
from dbgext.gathering.plan import Plan
from dbgext.gathering.watcher import Watcher
from dbgext.protocol import channel
from dbgext.protocol.collector import without_collector
from dbgext.protocol.handlers import TIME_SPENT
from dbgext.sidecar import holds
from dbgext.sidecar.agent_link import AgentLink
from dbgext.sources import dump_pool
from tests.harness import TESTS, wait_for
from tests.parsers import DUMPS
from tests.scenario import Scenario
from tests.simulation import write
from tests.test_run import SLEEPER, start_sleeper


def fail(*_, **__):
    raise KeyError("ours")


def test_a_fault_in_the_analysis_is_not_blamed_on_the_snapshot(monkeypatch):
    monkeypatch.setattr("dbgext.analysis.hangs.assessment.find_waits", fail)
    with pytest.raises(KeyError, match="ours"):
        dbgext.connect(TESTS / "snapshots/version-1.zip").diagnose()


def test_the_watcher_outlives_its_own_faults_and_says_so_once(tmp_path, monkeypatch):
    job, events = Scenario(ranks=2), []
    job.all_reduce(times=5)
    job.rank(0).issue("barrier")
    watcher = Watcher(job.after(seconds=10).job, Plan(f"touch {tmp_path}/paged", str(tmp_path)), events.append)
    with monkeypatch.context() as patch:
        patch.setattr("dbgext.analysis.hangs.assessment.find_waits", fail)
        for _ in range(3):
            job.after(seconds=watcher.step())
    assert [event.text for event in events] == ["The watcher failed, and goes on: KeyError('ours')"]
    monkeypatch.setattr(job.job, "save", fail)
    watcher.step()
    assert [event.kind for event in events] == ["problem", "hung", "problem"]
    wait_for((tmp_path / "paged").exists, "the command to run")


def test_the_collector_is_on_after_pauses_that_overlap_in_any_order(monkeypatch):
    """The first ends just after the second has seen the collector off."""
    first_is_in, second_has_looked = threading.Event(), threading.Event()
    first = threading.Thread(target=without_collector(lambda: (first_is_in.set(), second_has_looked.wait())))
    first.start()
    first_is_in.wait()

    def look_and_wait(is_enabled=gc.isenabled):
        seen = is_enabled()
        second_has_looked.set()
        first.join()
        return seen

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", look_and_wait)
        without_collector(int)()
    assert gc.isenabled()


def test_the_collector_is_on_after_ctrl_c_at_any_line():
    def interrupt_at(count):
        def trace(frame, event, _):
            nonlocal count
            # The interpreter looks for signals as a function starts, and after a call.
            if event in ("call", "return") and (count := count - 1) < 0:
                raise KeyboardInterrupt
            return trace

        return trace

    paused = without_collector(lambda: None)
    for count in range(4):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            sys.settrace(interrupt_at(count))
            paused()
        assert gc.isenabled()


def test_a_collector_that_the_user_has_switched_off_stays_off():
    gc.disable()
    try:
        dbgext.connect(TESTS / "snapshots/version-1.zip").diagnose()
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.fixture
def ends():
    sidecar, agent = socket.socketpair()
    with sidecar, agent:
        yield AgentLink(sidecar), agent
        agent.shutdown(socket.SHUT_RDWR)


def test_an_event_or_a_beat_that_cannot_be_handled_is_no_held_gil(ends):
    link, agent = ends
    link.start(on_event=fail, on_beat=fail, on_garbage=fail)
    agent.settimeout(30)
    channel.send(agent, channel.PAUSED.encode({}))
    for _ in range(2):  # The second comes only if the reply to the first was read.
        channel.send(agent, channel.encode({"id": channel.receive(agent)[0]["id"], "result": {}}))
    assert not link.is_silent()


def test_garbage_on_the_channel_ends_the_sidecar(ends):
    link, agent = ends
    link.start(on_event=fail, on_beat=fail, on_garbage=(gave_up := threading.Event()).set)
    agent.sendall(b"\0\0\0\3\0\0\0\0abc")
    assert gave_up.wait(30)


def test_a_new_sidecar_uses_no_id_to_which_the_agent_may_yet_reply():
    first_ids = []
    for _ in range(2):
        sidecar, agent = socket.socketpair()
        with sidecar, agent:
            (link := AgentLink(sidecar)).start(on_event=fail, on_beat=fail, on_garbage=fail)
            first_ids.append(channel.receive(agent)[0]["id"])
            agent.close()
            assert link.ended.wait(30)
    assert first_ids[1] - first_ids[0] > 1000


def test_a_console_that_opens_as_a_hold_ends_has_a_hold(monkeypatch):
    leases, opened = [], threading.Event()
    monkeypatch.setattr(holds, "_GRACE_S", 0.0)
    monkeypatch.setattr(holds.Holder, "_ask_all", lambda self, lease: leases.append(lease))

    def open_meanwhile():
        """The last thing that a hold asks, before it decides to end."""
        if not opened.is_set():
            opened.set()
            monkeypatch.setattr(holds, "_GRACE_S", 60.0)
            second.start()
            second.join(0.2)
        return 0.0

    holder = holds.Holder(SimpleNamespace(agent=SimpleNamespace(silent_for=open_meanwhile)), None, None)
    second = threading.Thread(target=holder.hold)
    holder.hold()
    assert opened.wait(30)
    wait_for(lambda: 0 in leases, "the first hold to end")
    second.join()
    assert leases[-1] > 0
    holder.release()


def test_time_spent_waits_for_a_call_that_holds_the_gil(jobs):
    source = "import ctypes, os, time\nprint('READY', flush=True)\n"
    source += "while not __import__('gc').callbacks: time.sleep(0.01)\nctypes.PyDLL(None).usleep(1_700_000)\n"
    job = start_sleeper(jobs, "one", source=source + "time.sleep(3600)").connect()
    assert job._ask(TIME_SPENT({"duration": 1.2}), [0], None).failures == {}


def test_the_jobs_own_handler_comes_before_one_of_dbgexts(jobs):
    source = "import dbgext\n@dbgext.handler\ndef status(): return 'mine'\n"
    running = start_sleeper(jobs, "one", source=source + SLEEPER)
    job = running.connect()
    assert list(job.call("status").df["value"]) == ["mine"]
    assert list(job.call("ping").df["value"]) == [{}]
    assert list(job.ranks().df["state"]) == ["running"]
    running.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: list(job.ranks().df["state"]) == ["stopped"], "the rank to stop")
    assert "stopped by a signal" in job.call("status").failures[0]
    assert job.call("ping").failures == {}


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("os.kill(os.getpid(), 9)", "the process that read it was ended by SIGKILL. The file may be sound"),
        ("1 / 0", "dbgext failed to read it (ZeroDivisionError"),
        ("os.path.exists(once := f'{path}.once') or (open(once, 'w'), os._exit(1))", None),
    ],
    ids=["killed", "raises", "dies once"],
)
def test_the_death_of_a_dump_worker_is_not_blamed_on_the_file(fault, says, tmp_path, monkeypatch):
    source = dump_pool._WORKER.read_text().replace("__file__", repr(str(dump_pool._WORKER)))
    reading = "dump = try_to_read("
    assert reading in source
    (tmp_path / "worker.py").write_text(source.replace(reading, f"path.endswith('_0') and ({fault}); {reading}"))
    monkeypatch.setattr(dump_pool, "_WORKER", tmp_path / "worker.py")
    failures = dbgext.connect(write(tmp_path / "dumps", DUMPS)).ranks().failures
    assert says in failures[0] if says else failures == {}
