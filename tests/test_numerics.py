"""`--numerics` on live jobs. `test_replays.py` has the verdicts, and `test_history_rules.py` the rules."""

import json
import math

import pytest

import dbgext
from tests.answers import answer
from tests.harness import cli, line_of, wait_for
from tests.modes import differences_by_mode

pytestmark = pytest.mark.torch

OPTIMIZERS = {"PRELOAD": "torch._dynamo"}  # The first optimizer imports it.
NAN_ON_RANK_1 = """
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(rank)
for step in range(10**6):
    time.sleep(0.01)
    batch = torch.randn(2, 4)
    if (rank, step) == (1, 12):
        batch[1, 3] = torch.nan
    loss = model(batch).sum()  # forward
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item(), file=open(f"losses{rank}", "a"))
    dist.broadcast(has_finished := torch.tensor(os.path.exists("finish")), 0)
    if has_finished:
        break
dist.destroy_process_group()
"""


def test_no_mode_of_training_changes_and_each_step_is_counted(jobs):
    differences = differences_by_mode(jobs, steps=4, backend="eager")
    assert len(differences) == 10
    assert not any(differences.values()), differences
    job = dbgext.connect("modes")
    history = job.history().df
    assert list(history[history["rank"] == 0]["step"]) == list(range(4 * len(differences)))
    assert (job.diagnose().state, job.diagnose().findings) == ("finished", [])


def test_a_nan_is_held_announced_saved_and_remembered(jobs):
    options = ["--numerics", "--post-mortem", "--watch", "--on-hang", "touch cancelled"]
    running = jobs.start(NAN_ON_RANK_1, options=options, env=OPTIMIZERS)
    running.wait_for_log("rank 1 is held at train.py:16, since the model's input args[0] was NaN in step 12.")
    job, expected = running.connect(), {"state": "diverged", "culprits": [1], "cause": "nonfinite"}
    held = job.diagnose()
    assert answer(held) == expected
    assert held.summary.endswith("It is held there for a console.")
    assert [place["line"] for place in held.where] == [line_of(running.script, "# forward")]
    assert (held.findings[0]["step"], held.findings[0]["next_step"]) == (12, "%dist_pdb --rank 1")

    running.wait_for_log("Saved ")
    assert "DIVERGED: in step 12" in running.log
    assert "(12, [[1, 3]])" in str(job.pdb(1, command=["p step, batch.isnan().nonzero().tolist()"]))
    wait_for(lambda: job.history().df["step"].max() > 30, "the job to go on")
    (jobs.folder / "finish").touch()
    assert running.finish() == 0
    assert [running.log.count(text) for text in ("is held at", "DIVERGED", "HUNG")] == [1, 1, 0]
    assert not (jobs.folder / "cancelled").exists()

    (snapshot,) = jobs.folder.glob("*.zip")
    assert answer(dbgext.connect(snapshot).diagnose()) == expected
    assert dbgext.connect(snapshot).history().df["step"].max() == 11
    jobs.wait_until_gone()
    assert answer(ended := job.diagnose()) == expected
    assert ended.summary.endswith("The job then ran to its end.")
    rows = json.loads(cli("history", "--job", running.name, "--ranks", 1, "--json").stdout)["rows"]
    logged = [float(line.split()[1]) for line in (jobs.folder / "losses1").read_text().splitlines()]
    assert [row["loss"] for row in rows] == [None if math.isnan(loss) else loss for loss in logged]


def test_on_a_gpu_the_host_never_waits_and_a_hung_device_is_not_read(jobs):
    """The device is kept busy for good, so any synchronising call would block."""
    source = """
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, bias=False).cuda())
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.ones(2, 4).cuda()
    held = torch.tensor([1.0, 2.0 + rank]).cuda()

    def train():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.02)

    # Emulated kernels compute nothing, so copies stand in for the two that the courier launches.
    from unittest import mock
    from dbgext.agent.numerics import courier
    def stack(scalars):
        stacked = torch.empty(len(scalars), device="cuda")
        return [stacked[place].copy_(scalar) for place, scalar in enumerate(scalars)] and stacked
    def full(shape, number, **_):
        return torch.tensor(float(number)).pin_memory().to("cuda", non_blocking=True)
    delivered = []
    torch.cuda._sleep(10**9)
    with mock.patch("torch.stack", stack), mock.patch("torch.full", full):
        courier.send([held[1], torch.tensor(7.0)], delivered.append)
    before = list(delivered)
    torch.cuda.synchronize()
    courier.collect()
    sys.stdout.write(f"delivered {before} {delivered}\\n")  # In one piece, since the ranks share a log.

    stop = torch.zeros(1).cuda()
    for step in range(10**6):
        train()
        dist.broadcast(stop.copy_(torch.tensor([float(os.path.exists("stall"))])), 0)
        if step == 20:
            print("READY")
        if stop.item():
            break
    torch.cuda._sleep(10**13)
    for _ in range(8):
        train()
    sys.stdout.write(f"AHEAD at step {step + 1}\\n")
    torch.cuda.synchronize()
    """
    running = jobs.start(source, options=["--numerics"], env={"EMULATOR_SLEEPS": "1"} | OPTIMIZERS, emulated=True)
    job = running.wait_for_log("READY", 2).connect()
    assert "delivered [] [[3.0, 7.0]]" in running.log
    assert list(job.compare("[held, batch]").df["agrees"]) == [False, False, True, True]
    assert job.diagnose().findings == []

    (jobs.folder / "stall").touch()
    running.wait_for_log("AHEAD", 2)
    verdict = running.verdict_when(lambda verdict: verdict.state == "hung")[-1]
    assert f"AHEAD at step {verdict.findings[0]['step']}\n" in running.log
    history = job.history().df
    assert history["step"].max() == verdict.findings[0]["step"] + 7
    assert history["gpu_memory"].min() > 0
    compared = job.compare("model")
    assert compared.df["agrees"].isna().all()
    assert "its GPU has work that does not end" in str(compared)
    assert "cannot be fully debugged" not in running.log
