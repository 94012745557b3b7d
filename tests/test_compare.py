"""`compare` on live jobs."""

import json

import pytest

from dbgext import DbgextError
from tests.harness import cli

pytestmark = pytest.mark.torch

TRAINING = """
import queue
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
hybrid = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
sharded = fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (4,)))
pairs = [dist.new_group(members) for members in ([0, 1], [2, 3])]
torch.manual_seed(rank // 2)
stage = nn.parallel.DistributedDataParallel(nn.Linear(8, 8), process_group=pairs[rank // 2])
optimizer = torch.optim.Adam(model.parameters())
large = torch.arange(1500 * 700.0).view(1500, 700).sin()
nudged = large.clone()
if rank == 3:
    nudged[1200, 5] += 0.5
    hybrid.bias.detach().to_local().add_(1)
torch.manual_seed(rank)
for step in range(10**6):
    batch = torch.randn(4, 8)
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.01)
    if step == 20:
        print("READY", flush=True)
    if rank == 0 and os.path.exists("hang"):
        queue.Queue().get()
"""


def disagreeing(result):
    table = result.df[~result.df["agrees"]]
    return {name: list(rows["rank"]) for name, rows in table.groupby("name")}


def test_a_moving_job_is_compared_entry_by_entry(jobs, shell):
    training = jobs.start(TRAINING, 4, env={"PRELOAD": "torch.distributed.fsdp"}).wait_for_log("READY", 4)
    job = training.connect()
    for _ in range(3):
        result = job.compare("{'model': dict(model.named_parameters()), 'optimizer': optimizer, 'step': step}")
        assert result.df["agrees"].all(), str(result)
        assert set(result.df["step"].astype(str)) == set(result.df[result.df["name"] == "step"]["value"])
    assert "optimizer.state.module.0.weight.exp_avg" in set(result.df["name"])
    assert "which paused the job for" in str(result)

    whole = shell.value("%dist_compare model")
    assert set(disagreeing(whole)) == {"module.1.running_mean", "module.1.running_var"}
    assert "Buffers, such as running statistics, follow each rank's own batches." in str(whole)

    mixed = job.compare("{'a': nudged.t(), 'b': large[:, ::2], 'c': large.bfloat16(), 'd': nudged.numpy()}")
    assert disagreeing(mixed) == {"a": [3], "d": [3]}
    assert list(mixed.df[mixed.df["name"] == "a"]["distance"]) == pytest.approx([0, 0, 0, 0.5], abs=1e-4)
    assert str(mixed).startswith("2 of 4 entries differ, first a: one value on ranks 0-2, another on rank 3.")

    shards = job.compare("[hybrid, sharded, stage.state_dict()]")
    assert disagreeing(shards) == {"0.bias": [1, 3]}  # Neither of two replicas is most of them.
    assert "2 more are shards that no other rank holds" in str(shards)

    odd = job.compare("[1 // rank, torch.ones(2 + (rank == 2)), object(), *[5] * (rank != 1)]")
    notes = {(name, rank): note for name, rank, note in odd.df[["name", "rank", "note"]].to_numpy()}
    assert odd.failures == {0: "ZeroDivisionError: integer division or modulo by zero"}
    assert (notes["1", 2], notes["3", 1]) == ("its shape or type differs", "it has no such entry")
    assert "has no digest" in notes["2", 3]
    assert "over 10,000 entries" in job.compare("[[n] for n in range(20_000)]").failures[0]
    with pytest.raises(DbgextError, match="SyntaxError"):
        job.compare("a b")
    rows = json.loads(cli("compare", "rank > 0", "--ranks", "0-2", "--json").stdout)["rows"]
    assert [(row["name"], row["rank"], row["agrees"]) for row in rows] == [("rank > 0", n, n > 0) for n in range(3)]

    (jobs.folder / "hang").touch()
    training.wait_until_hung()
    standing = job.compare("list(model.parameters())")
    assert standing.df["agrees"].all()
    assert "Read where the ranks stood in step" in str(standing)


def test_without_steps_it_says_so_and_read_only_refuses_it(jobs):
    source = """
    dist.init_process_group("gloo")
    print("READY", flush=True)
    for count in range(10**9):
        dist.barrier()
        time.sleep(0.002)
    """
    moving, locked = (jobs.start(source, options=options) for options in ([], ["--read-only"]))
    job = moving.wait_for_log("READY", 2).connect()
    assert "could not be brought to one step (not all of them make steps)" in str(
        job.compare("time.sleep(0.1) or count")
    )
    history = job.history()
    assert history.df["step"].isna().all()
    assert history.df.groupby("rank")["memory"].min().gt(10**7).tolist() == [True, True]
    assert "only memory is shown" in str(history)
    with pytest.raises(DbgextError, match="--read-only, which refuses compare"):
        locked.wait_for_log("READY", 2).connect().compare("count")
