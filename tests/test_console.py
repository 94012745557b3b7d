"""pdb on real jobs."""

import re
import signal
import subprocess

import pytest

from dbgext import DbgextError
from dbgext.protocol.consoles import LEASE_S
from tests.harness import DBGEXT, TESTS, cli, line_of, wait_for

pytestmark = pytest.mark.torch

LOOP = """
from datetime import timedelta

def scale(value, factor=2):
    doubled = value * factor  # in scale
    return doubled

def train():
    total, stop = torch.zeros(1), 0
    for step in range(100_000):
        time.sleep(0.01)
        flag = torch.tensor([float(stop)])  # flag
        dist.all_reduce(flag)
        total += scale(1)  # call
        if flag.item():
            break
        if step % 20 == 5:
            print("READY", flush=True)
    print(f"rank {dist.get_rank()} ends with {stop}", flush=True)

dist.init_process_group("gloo")
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=float(os.environ.get("TIMEOUT", 600))))
train()
"""


@pytest.fixture
def running(jobs):
    return jobs.start(LOOP).wait_for_log("READY")


def moves(job):
    job.wait_for_log("READY", job.log.count("READY") + 4)


def test_a_blocked_rank_is_inspected_and_left_as_it_was(jobs):
    job = jobs.start(TESTS / "zoo/rank0_only_collective.py", 4)
    before = job.wait_until_hung()
    script = (
        "where\nargs\nup\np epoch, rank\nlist\ndown\npp {'v': loss.item()}\nloss = loss * 4\nloss\n1 +\nq\np 'never'\n"
    )
    output = cli("pdb", "--rank", 0, stdin=script).stdout
    for expected in ("blocked in a call", "(8)log_mean()\n-> dist.all_reduce(loss)", "loss = tensor(0.5000)", "(3, 0)"):
        assert expected in output
    assert re.search(r"18\s+->\s+log_mean", output)
    assert "{'v': 0.5}" in output
    assert "tensor(2.)" in output
    assert "SyntaxError" in output
    assert "never" not in output
    assert "cannot be extended: the job times out in 29 min" in output
    assert "1" in cli("pdb", "--rank", 1, stdin="p rank").stdout.splitlines()
    assert job.connect().diagnose().where == before.where
    assert job.log.count("opens a pdb console") == 2


def test_a_piped_script_changes_a_local_and_the_job_ends_with_it(jobs):
    job = jobs.start(LOOP, torchrun=True).wait_for_log("READY")
    done = cli("pdb", "--rank", 1, stdin=f"b train.py:{line_of(job.script, '# flag')}\nc\nstop = 7\n")
    assert done.returncode == 0, done.stderr
    assert job.finish() == 0
    assert "rank 1 ends with 7" in job.log
    assert "Quit" not in job.log
    jobs.wait_until_gone()


def test_stepping_breakpoints_and_display(running):
    call, inside = line_of(running.script, "# call"), line_of(running.script, "# in scale")
    with running.connect().console(0) as pdb:
        pdb.run(f"tbreak {call}")
        assert f"({call})train()" in pdb.run("continue")
        step = int(pdb.run("p step"))
        pdb.run("display total")
        assert "--Call--" in pdb.run("step")
        assert f"({inside})scale()" in pdb.run("next")
        assert pdb.view["locals"] == {"value": "1", "factor": "2"}
        pdb.run("factor = 100")
        assert "scale()->100" in pdb.run("return")
        assert f"display total: tensor([{2 * step + 100}.])  [old: tensor([{2 * step}.])]" in pdb.run("until")
        pdb.run(f"break {call}, step == {step + 3}")
        pdb.run("c")
        assert pdb.run("p step") == f"{step + 3}\n"
        assert pdb.view["breakpoints"] == [call]
        pdb.run("clear")
        pdb.run("break scale")
        assert f"({inside})scale()" in pdb.run("c")
        assert "End of file" in pdb.run("b 9999")
        assert "Blank or comment" in pdb.run("b 4")
        assert "not available" in pdb.run("restart")
        verdict = running.connect().diagnose()
        assert (verdict.culprits, verdict.summary[:6]) == ([], "PAUSED")
    moves(running)
    traced = "[top.f_trace is not None for top in sys._current_frames().values()]"
    assert not any(running.connect().eval(traced).df["value"][0])


def test_statements_blocks_output_and_bad_values(running):
    with running.connect().console(1) as pdb:
        pdb.run(f"tbreak {line_of(running.script, '# call')}")
        pdb.run("c")
        assert pdb.run("c = 3") + pdb.run("p [c * stop for _ in range(2)]") == "[0, 0]\n"
        assert pdb.run("for i in range(2):\n    print('mine', i)") == "mine 0\nmine 1\n"
        assert (
            pdb.run("torch.is_grad_enabled(), __import__('threading').current_thread().name")
            == "(True, 'MainThread')\n"
        )
        pdb.run("class Bad:\n    def __repr__(self): raise ValueError('no repr')")
        assert pdb.run("p Bad()") == "*** ValueError: no repr\n"
        assert "[cut: 10,000,002 characters" in pdb.run("p 'x' * 10**7")
        assert "[cut:" in pdb.run("print('x' * 10**7)")
        assert "SystemExit" in pdb.run("sys.exit(3)")
        assert pdb.run("breakpoint()") == ""
        assert pdb.complete("p tot") == (2, ["total"])
        assert "all_reduce" in pdb.complete("dist.all_r")[1]
    moves(running)
    assert "mine" not in running.log


@pytest.mark.parametrize("command", ["time.sleep(3600)", "while True: pass"])
def test_a_command_that_never_returns_can_be_interrupted_or_left(command, running):
    job = running.connect()
    with job.console(0) as pdb:
        pdb.wait()
        pdb.run(command, timeout=0.3)
        assert not pdb.ready
        assert job.stacks().failures == {}
        pdb.interrupt()
        pdb.wait()
        assert "Interrupted" in pdb.read()
        assert pdb.run("p 1 + 1") == "2\n"
        pdb.run(command, timeout=0.3)
    moves(running)


def test_a_stuck_command_on_a_blocked_rank_is_left_behind_and_threads_can_be_inspected(jobs):
    job = jobs.start(TESTS / "faults/lock_held_by_thread.py").wait_for_log("READY")
    with job.connect().console(0) as pdb:
        pdb.wait()
        pdb.run("cache_lock.acquire()", timeout=0.2)
        pdb.interrupt()
        assert "left behind" in pdb.run("thread")
        assert "upload()" in pdb.run("thread 2") + pdb.run("thread 1")
        assert "not stepped" in pdb.run("next")


def test_a_pause_longer_than_the_timeout_is_survived_and_the_timeout_comes_back(jobs):
    job = jobs.start(LOOP, 3, env={"TIMEOUT": "4"}).wait_for_log("READY")
    with job.connect().console(1) as pdb:
        assert "slept" in pdb.run("time.sleep(6) or 'slept'")
        assert pdb.warning == ""
    moves(job)
    timeout = "dist.group.WORLD._get_backend(torch.device('cpu')).options._timeout.total_seconds()"
    wait_for(lambda: list(job.connect().eval(timeout).df["value"]) == [4, 4, 4], "the timeouts to be restored")


def test_a_peer_in_recv_survives_a_long_pause(jobs):
    source = LOOP.replace(
        "dist.all_reduce(flag)", "(dist.recv if dist.get_rank() else dist.send)(flag, 1 - dist.get_rank())"
    )
    source = source.replace('"gloo")', '"gloo", timeout=timedelta(seconds=4))')
    job = jobs.start(source, env={"TIMEOUT": "4"}).wait_for_log("READY")
    with job.connect().console(0) as pdb:
        pdb.run("time.sleep(6)")
    moves(job)


def test_the_job_resumes_when_its_client_is_killed(jobs, running):
    client = jobs.spawn([*DBGEXT, "pdb", "--rank", 0], stdin=subprocess.PIPE)
    client.process.stdin.write(f"b {line_of(running.script, '# call')}\nc\np 'stop' + 'ped'\n".encode())
    client.process.stdin.flush()
    client.wait_for_log("stopped")
    assert list(running.connect().ranks().df["state"]) == ["paused", "running"]
    with pytest.raises(DbgextError, match=r"has had a console on it for .* --take-over"):
        running.connect().console(0)
    client.process.kill()
    count = running.log.count("READY")
    wait_for(lambda: running.log.count("READY") > count + 4, "the job to resume", timeout=LEASE_S + 10)


def test_taking_over_keeps_the_stop(running):
    job = running.connect()
    with job.console(0) as first:
        first.run("marker = 41")
        with job.console(0, take_over=True) as second:
            assert second.run("p marker + 1").endswith("42\n")
            wait_for(lambda: "taken over" in first.read(), "the first console to notice")
    moves(running)


def test_the_missing_collective_frees_a_hung_job(jobs):
    job = jobs.start(TESTS / "zoo/new_group_skipped.py", 4)
    job.wait_until_hung()
    assert cli("pdb", "--rank", 1, stdin="dist.new_group(list(range(world)), group_desc='eval')\n").returncode == 0
    assert job.finish() == 0


GATED = """
dist.init_process_group("gloo")
print("READY", flush=True)
with open("gate") as gate:
    gate.read()
answer = 1
print("answer " + str(answer), flush=True)  # last
"""


@pytest.mark.parametrize("stays", [True, False])
def test_a_breakpoint_on_a_blocked_rank_fires_later_unless_the_console_is_left(stays, jobs):
    subprocess.run(["mkfifo", jobs.folder / "gate"], check=True)
    job = jobs.start(GATED, 1).wait_for_log("READY")
    with job.connect().console(0) as pdb:
        assert "blocked in a call" in pdb.run(f"b {line_of(job.script, '# last')}")
        pdb.run("continue", timeout=0.2)
        if not stays:
            pdb.close()
        (jobs.folder / "gate").write_text("open")
        if stays:
            pdb.run("answer = 2")
    assert job.finish() == 0
    assert f"answer {1 + stays}" in job.log


def test_continue_then_the_end_of_input_leaves(running):
    assert cli("pdb", stdin="continue\n", timeout=30).returncode == 0
    moves(running)


def test_interrupt_breaks_into_a_running_rank_again(running):
    with running.connect().console(0) as pdb:
        pdb.wait()
        pdb.send("continue")
        moves(running)
        pdb.interrupt()
        assert "train()" in pdb.run("where")


def test_a_rank_that_dies_mid_command_ends_the_console_with_a_message(running):
    done = cli("pdb", "--rank", 1, stdin="os._exit(9)\np 1\n")
    assert "Lost rank 1: it exited" in done.stdout
    assert "Traceback" not in done.stderr


def test_a_signal_reaches_a_stopped_rank(jobs):
    source = "import signal\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(5))\n" + LOOP
    job = jobs.start(source, 1).wait_for_log("READY")
    with job.connect().console(0) as pdb:
        pid = int(pdb.run("p os.getpid()").splitlines()[-1])
        next(process for process in jobs.processes() if process.pid == pid).send_signal(signal.SIGTERM)
        assert job.finish() == 5


def test_a_rank_that_holds_the_gil_has_no_console(jobs):
    job = jobs.start(TESTS / "zoo/gil_held.py", 3)
    job.wait_until_hung()
    done = cli("pdb", "--rank", 2)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "held the GIL" in done.stderr


def test_commands_give_static_output(running, shell):
    transcript = shell.value("%dist_pdb --rank 1 -c 'p {dist.get_rank()}' -c where")
    assert list(transcript.df["output"])[1] == "{1}\n"
    assert "(Pdb) where" in transcript._repr_html_()


def test_stepping_through_a_compiled_function_compiles_nothing_of_ours(jobs):
    source = """
    @torch.compile(backend="eager")
    def error(x):
        for _ in range(20):
            x = (x @ x).sin()
        return x.mean()

    dist.init_process_group("gloo")
    error(x := torch.randn(200, 200))
    print("READY", flush=True)
    while True:
        loss = error(x)
    """
    running = jobs.start(source, 1, env={"PRELOAD": "torch._dynamo", "TORCH_LOGS": "dynamo"}).wait_for_log("READY")
    job = running.connect()
    for _ in range(3):
        assert "***" not in str(job.pdb(0, command=["next", "next", "next", "next", "step"]))
    assert job.profile(duration=0.1).failures == {}
    assert running.process.poll() is None, running.log
    assert [
        line.split("start tracing ")[1].split()[0] for line in running.log.splitlines() if "start tracing" in line
    ] == ["error"]
