"""`diverge` on real jobs."""

import re

import pytest

from tests.harness import line_of, wait_for

pytestmark = pytest.mark.torch

# Each function has a harmless branch, and in step 3 a bug.
SHAPES = """
from types import SimpleNamespace

dist.init_process_group("gloo")
rank, asked = dist.get_rank(), []

def is_odd_one(step):
    asked.append(step)
    return step == 3 and rank == 2

def log(step):
    if rank != 0:  # early_return harmless
        return
    for _ in range(3):
        str(step)

def early_return():
    for step in range(5):
        log(step)
        if is_odd_one(step):  # early_return bug
            pass

def skipping():
    for step in range(5):
        for sample in range(3):
            if sample == rank:  # skipping harmless
                continue
            [str(each) for each in range(rank)]
        if step == 3 and rank == 2:  # skipping bug
            pass

def leaving_a_loop():
    for step in range(5):
        for sample in range(9):
            if sample > rank:  # leaving_a_loop harmless
                break
        if step == 3 and rank == 2:  # leaving_a_loop bug
            pass

def within_a_side():
    for step in range(5):
        if rank == 0:  # within_a_side harmless
            dist.send(torch.ones(1), 1)
            dist.send(torch.ones(1), 2)
        else:
            dist.recv(torch.ones(1), 0)
            if (rank == 2 and  # within_a_side bug
                    step == 3):
                pass

def raising():
    for step in range(5):
        for _ in range(rank):  # raising harmless
            pass
        try:
            1 / (step != 3 or rank != 2)  # raising bug
        except ZeroDivisionError:
            pass

def finishing():
    for step in range(5):
        try:
            if rank == 0:  # finishing harmless
                raise KeyError
            str(step)
        except KeyError:
            pass
        finally:
            if step == 3 and rank == 2:  # finishing bug
                pass

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index

def forking():
    for step in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=1):
        if rank == 0:  # forking harmless
            pass
        if step == 3 and rank == 2:  # forking bug
            pass

class Settings:
    limits = {"high": 4}

    @property
    def floor(self):
        return len(asked) * 0

def variables(settings=Settings()):
    for step in range(5):
        batch = SimpleNamespace(scores=torch.arange(20.0) * (step == 3 and rank == 2))
        if rank == 0:  # variables harmless
            pass
        if batch.scores.max() > settings.limits["high"] + settings.floor:  # variables bug
            pass

for shape in (early_return, skipping, leaving_a_loop, within_a_side, raising, finishing, forking, variables):
    dist.barrier()
    breakpoint()
    shape()
"""
SKIPS_A_COLLECTIVE = """
rank = int(os.environ["RANK"])
device = torch.device(os.environ["DEVICE"], int(os.environ["LOCAL_RANK"]))
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
spike_at = -1
for step in range(10**6):
    time.sleep(0.005)
    loss = torch.tensor(9.0 if step == spike_at and rank == 1 else 1.0).to(device)
    if rank == 0:  # logs
        print("READY", flush=True)
    if loss.item() < 5:  # the bug
        dist.all_reduce(loss)
    total = loss.item()
    dist.barrier()
"""


def test_each_shape_of_harmless_branch_is_passed_and_the_bug_behind_it_found(jobs):
    job = jobs.start(SHAPES, 3).wait_for_ranks("is paused at the breakpoint", 3)
    found = {}
    with job.connect().console("all") as pdb:
        assert pdb.run("p rank < 3").endswith("[0-2] True\n")
        for shape in re.findall(r"# (\w+) bug", SHAPES):
            for kind in ("harmless", "bug"):
                found[shape] = pdb.run("diverge", 60)
                place = f"The ranks diverge at train.py:{line_of(job.script, f'# {shape} {kind}')}:"
                assert found[shape].startswith(place), (shape, kind, found[shape])
            assert re.search(r"^  rank 2 goes to line", found[shape], re.MULTILINE), found[shape]
            assert pdb.run("p step") == "[0-2] 3\n"
            if shape == "early_return":
                assert pdb.run("p asked") == "[0-2] [0, 1, 2, 3]\n", "the condition ran again"
            if shape != "variables":
                assert pdb.run("continue").startswith("[0-2] It is paused at the breakpoint")
        assert "The ranks diverge at" not in pdb.run("diverge", 60)
        wait_for(lambda: pdb.mode == "closed", "the job to end")
    assert "Traceback" not in job.log
    assert re.findall(r"^      (\S+ = .*)", found["variables"], re.MULTILINE)[:3] == [
        "batch.scores = tensor(from 0.0 to 19.0)",
        "settings.limits['high'] = 4",
        "settings = <Settings>",
    ]
    assert job.finish() == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_stops_at_a_branch_around_a_collective_before_the_hang(device, jobs):
    environment = {"DEVICE": device, "EMULATOR_SLEEPS": "1"}
    job = jobs.start(SKIPS_A_COLLECTIVE, 3, env=environment, emulated=device == "cuda").wait_for_ranks("READY", 3)
    with job.connect().console("all") as pdb:
        assert "if rank == 0" in pdb.run("diverge", 60)
        pdb.send("diverge")
        wait_for(lambda: "have not diverged so far" in pdb.read(), "it to pass the harmless branch")
        pdb.interrupt()
        assert pdb.wait(30)
        assert "Interrupted before the ranks diverged" in pdb.read()
        pdb.run(f"spike_at = {int(pdb.run('p step').split()[1]) + 3}")
        found = pdb.run("diverge", 60)
        bug = line_of(job.script, "# the bug")
        assert f"at train.py:{bug}: if loss.item() < 5:" in found, found
        assert f"rank 1 goes to line {bug + 2}\n      loss = tensor(9.0)" in found
        assert f"ranks 0,2 go to line {bug + 1}\n      loss = tensor(1.0)" in found
        assert pdb.run("p step == spike_at") == "[0-2] True\n"
        odd, usual = next(each["values"] for each in pdb.panes["differing"] if each["name"] == "loss")
        assert (odd[0], odd[1][:11], usual[0], usual[1][:11]) == ("1", "tensor(9.0,", "0,2", "tensor(1.0,")

        past_the_bug = pdb.run("diverge", 60)
        assert "cannot go on in step" in past_the_bug
        assert re.search(r"\[0,2\] waiting at train.py:\d+ for all_reduce #\d+", past_the_bug), past_the_bug
