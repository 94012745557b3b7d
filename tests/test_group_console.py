"""pdb on several ranks of real jobs."""

import re
import subprocess

import psutil
import pytest

from dbgext import DbgextError
from dbgext.protocol import handlers
from dbgext.protocol.consoles import LEASE_S
from dbgext.protocol.failures import Code, Failure
from dbgext.protocol.registry import Registry
from dbgext.protocol.relaying import Router
from tests.harness import DBGEXT, TESTS, cli, line_of, wait_for
from tests.test_console import LOOP, moves

pytestmark = pytest.mark.torch

TRAINING = """
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
torch.manual_seed(rank)

def batch_of(size):
    inputs = torch.randn(size, 8)
    return inputs, inputs.sum(1, keepdim=True)

losses = []
breakpoint()
for step in range(120):
    inputs, targets = batch_of(4)
    loss = (model(inputs) - targets).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item().hex())
sys.stdout.write(f"LOSSES {rank} {losses}\\n")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture
def running(jobs):
    return jobs.start(LOOP, 3).wait_for_ranks("READY", 3)


def go_to(pdb, job, mark):
    pdb.run(f"tbreak {line_of(job.script, mark)}")
    return pdb.run("continue")


def test_one_prompt_steps_all_ranks_and_a_blocked_one_is_shown_as_waiting(running):
    flag, call = line_of(running.script, "# flag"), line_of(running.script, "# call")
    with running.connect().console("all") as pdb:
        assert pdb.wait(30)
        assert pdb.read() == f"[0-2] > {running.script.name}({call})train()\n      -> total += scale(1)  # call\n"
        assert re.fullmatch(r"\[0-2\] \d+\n", pdb.run("p step"))
        assert pdb.run("p dist.get_rank() % 2") == "[0,2] 0\n[1]   1\n"
        go_to(pdb, running, "# flag")
        assert pdb.run("n").count("[0-2]") == 1
        assert pdb.run("n").startswith(f"[0-2] > {running.script.name}({call})")

        go_to(pdb, running, "# flag")
        pdb.run("n")
        assert pdb.run("focus 2").startswith("In focus: rank 2, of 0-2.")
        assert pdb.prompt == "(Pdb 2) "
        waiting = rf"\[2\] waiting at train.py:{flag + 1} for all_reduce #\d+, which ranks 0-1 have not joined\n"
        assert re.fullmatch(waiting, pdb.run("n"))
        assert pdb.run("stop = 0; print('only here')") == "[2] only here\n"
        assert [(each["ranks"], each["line"], each["is_in_focus"]) for each in pdb.panes["sets"]] == [
            ("2", flag + 1, True),
            ("0-1", flag + 1, False),
        ]
        assert "has no rank 7" in pdb.run("focus 7")
        assert "only one is in focus" in pdb.run("diverge")
        pdb.run("focus all")
        assert pdb.run("n").startswith(f"[0-2] > {running.script.name}({call})")

        pdb.run("total += dist.get_rank() == 1")
        assert [(each["name"], each["values"][0][0]) for each in pdb.panes["differing"]] == [("total", "1")]
        assert "step" in pdb.panes["locals"]
        assert running.connect().diagnose().summary.startswith("PAUSED")

        pdb.send("continue")
        wait_for(lambda: pdb.mode == "running", "the ranks to run")
        moves(running)
        pdb.interrupt()
        assert pdb.wait(30)
        assert pdb.read().startswith(f"[0-2] > {running.script.name}({call})")
        pdb.run("q")
        assert pdb.mode == "closed"
    moves(running)


def test_ranks_stay_in_step_through_changes_of_focus(jobs):
    source = """
    def work():
        dist.barrier()
        return 1

    dist.init_process_group("gloo")
    breakpoint()
    for step in range(100):
        work()  # call
        time.sleep(0)  # after
    """
    job = jobs.start(source, 3).wait_for_ranks("is paused at the breakpoint", 3)
    call, after = line_of(job.script, "# call"), line_of(job.script, "# after")
    with job.connect().console("all") as pdb:
        go_to(pdb, job, "# call")
        assert re.search(rf"\[0\] waiting at train.py:{call} for barrier.*\n\[0\] 0\n", pdb.run("focus 0;;n;;p step"))
        pdb.run("focus all")
        assert pdb.run("n").startswith(f"[0-2] > train.py({after})")

        pdb.run("focus 1;;p step;;focus all")
        assert pdb.run("") == ""
        pdb.run("n")
        assert pdb.run("").startswith(f"[0-2] > train.py({call})")

        assert pdb.run("focus 1;;print(dist.barrier())").endswith("[1] busy with a command\n")
        pdb.run("focus 0,2;;dist.barrier();;focus all")
        wait_for(lambda: "busy" not in str(pdb.panes["sets"]), "rank 1's barrier to end")

        pdb.run("focus 1-2;;continue;;focus 0;;n")
        assert "barrier #3" not in pdb.run("focus all")
        assert "[0]   1\n[1-2] 2\n" in pdb.run("p step")


def test_a_breakpoint_stops_its_rank_or_the_group(jobs):
    source = """
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    print("READY", flush=True)
    for step in range(10**6):
        if step % 50 == 0:
            dist.barrier()
        time.sleep(0.01)  # rest
    """
    job = jobs.start(source, 3).wait_for_ranks("READY", 3)
    rest = line_of(job.script, "# rest")
    with job.connect().console("0-2") as pdb:
        pdb.run(f"b {rest}, rank == 1 and step % 50 == 1")
        alone = pdb.run("c")
        assert re.search(r"\[0,2\] waiting at train.py:\d+ for \w+ #\d+, which rank 1 has not joined", alone), alone
        pdb.run("clear")
        assert "stops all ranks" in pdb.run(f"b --group {rest}, rank == 1 and step % 50 == 0")
        together = pdb.run("c")
        assert "waiting" not in together
        assert all(each["words"].startswith("stopped") for each in pdb.panes["sets"])
        assert max(map(int, re.findall(r"\] +(\d+)", pdb.run("p step % 50")))) < 49


def test_a_thousand_commands_change_no_loss(jobs):
    stepped = jobs.start(TRAINING, 2, env={"PRELOAD": "torch._dynamo"})
    alone = jobs.start(stepped.script, 2, env={"PRELOAD": "torch._dynamo", "PYTHONBREAKPOINT": "0"})
    stepped.wait_for_ranks("is paused at the breakpoint", 2)
    commands = ["n", "n", "p __name__", "s", "n", "where", "until", "n", "args", "next"]
    with (job := stepped.connect()).console("all") as pdb:
        outputs = [pdb.run(command, 60) for command in commands * 100]
        assert int(job.eval("len(losses)", frame="<module>").df["value"].min()) > 20
    assert [output for output in outputs if not re.match(r"\[0(-1)?\] (?!\*\*\*|waiting)|$", output)] == []
    assert (stepped.finish(), alone.finish()) == (0, 0)
    losses = [sorted(re.findall("LOSSES.*", job.log)) for job in (stepped, alone)]
    assert len(losses[0]) == 2
    assert losses[0] == losses[1]


def test_a_command_runs_once_when_it_or_its_answer_is_lost(running, monkeypatch):
    ask, losses = Router.ask, iter(["answer", "request"] * 3)

    def lossy(self, processes, query, *rest):
        loss = next(losses, None) if query.name == handlers.PDB_SEND.name and processes[-1].rank == 2 else None
        replies = ask(self, processes[:-1] if loss == "request" else processes, query, *rest)
        if loss:
            replies.answers = [answer for answer in replies.answers if answer.rank != 2]
            replies.failures[2] = Failure(Code.BROKEN, "the connection broke")
        return replies

    with running.connect().console("all") as pdb:
        pdb.run("sys.count = 0")
        monkeypatch.setattr(Router, "ask", lossy)
        for _ in range(4):
            pdb.run("sys.count += 1")
        assert pdb.run("sys.count") == "[0-2] 4\n"
    assert next(losses, None) is None


def test_timeouts_stay_extended_and_the_others_usable_when_the_holding_rank_goes(jobs):
    job = jobs.start(LOOP, 4, env={"TIMEOUT": "3"}).wait_for_ranks("READY", 4)
    timeout = "dist.group.WORLD._get_backend(torch.device('cpu')).options._timeout.total_seconds()"
    holders = "sorted(sys.modules['dbgext.agent.timeouts']._leases)"
    with job.connect().console("0-2") as pdb:
        assert pdb.wait(30)
        assert set(job.connect().eval(timeout).df["value"]) == {12 * 3600}
        (holder,) = job.connect().eval(holders, ranks=3).df["value"][0]
        psutil.Process(int(holder.partition("/")[2])).kill()
        wait_for(lambda: pdb.focus == [1, 2], "the rank to be lost")
        assert re.search(r"Lost rank 0: it exited .* ago", pdb.read())
        assert pdb.run("p 6 * 7") == "[1-2] 42\n"
        wait_for(lambda: set(job.connect().eval(holders, ranks=1).df["value"][0]) - {holder}, "another to hold")
        # While they are still paused: once they go on, they die of their lost peer.
        with job.connect().console("0-2", take_over=True) as later:
            assert re.match(r"\*\*\* No console on rank 0: it exited", later.read())


def test_every_rank_resumes_when_the_client_is_killed_during_diverge(jobs, running):
    client = jobs.spawn([*DBGEXT, "pdb", "--ranks", "all"], stdin=subprocess.PIPE)
    client.process.stdin.write(b"diverge\n")
    client.process.stdin.close()
    client.wait_for_log("have not diverged so far")
    assert running.connect().diagnose().culprits == []
    client.process.kill()
    states = lambda: set(running.connect().ranks().df["state"])  # noqa: E731
    wait_for(lambda: states() == {"running"}, "the ranks to resume", LEASE_S + 15)
    moves(running)
    traced = "[top.f_trace is not None for top in sys._current_frames().values()]"
    assert not any(map(any, running.connect().eval(traced).df["value"]))


def test_the_next_step_of_a_verdict_opens_the_culprit_beside_a_rank_that_waits(jobs):
    job = jobs.start(TESTS / "nccl/loader_stuck.py", 3, env={"EMULATOR_SLEEPS": "1"}, emulated=True)
    assert job.wait_until_hung().findings[0]["next_step"] == "%dist_pdb --ranks 0,2"
    output = cli("pdb", "--ranks", "0,2", stdin="p step\nfocus 2\nbatches.put(torch.ones(64))\n").stdout
    assert "[0] waiting at loader_stuck.py:22 for all_reduce #6" in output, output
    assert "[2] waiting at loader_stuck.py:19, in get" in output
    assert "(Pdb) p step\n[0,2] 5\n" in output
    assert "(Pdb 2) batches.put" in output
    wait_for(lambda: set(job.connect().eval("step").df["value"]) == {6}, "the job to take one more step")


def test_too_many_ranks_are_refused_and_many_go_through_one_port(jobs, running, monkeypatch):
    with pytest.raises(DbgextError, match=r"at most 256 ranks, and these are 300\. Choose one of each kind"):
        running.connect().console("0-299")
    assert "Both --rank and --ranks" in cli("pdb", "--rank", 1, "--ranks", "0-1").stderr
    assert "opens a pdb console" not in running.log

    monkeypatch.setattr("dbgext.gathering.rank_console._MOST_POLLS_THROUGH_ONE_PORT", 2)
    door = Registry(jobs.registry).processes(running.name)[0]
    transcript = running.connect(via=f"127.0.0.1:{door.port}").pdb(ranks="all", command=["n", "p 6 * 7"])
    assert transcript.df.iloc[-1].to_dict() == {"rank": "0-2", "command": "p 6 * 7", "output": "[0-2] 42\n"}
