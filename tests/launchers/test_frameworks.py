"""accelerate, Lightning and Ray Train, each starting its own ranks on one host."""

import shutil
import tempfile

import pytest

from tests.harness import PREAMBLE
from tests.launchers.checks import check_hang

ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step in range(8):
    if step == 4 and accelerator.process_index == 1:
        print("READY", flush=True)
        time.sleep(3600)  # culprit
    accelerator.backward(model(torch.ones(4)).sum())
    optimizer.step()
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if index == 4 and self.global_rank == 0:
            print("READY", flush=True)
            self.log("only_here", 1.0, sync_dist=True)  # culprit
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(accelerator="cpu", devices=3, strategy="ddp", max_epochs=1, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 4), num_workers=1))
"""
RAY = """
import ray
import ray.train.torch

def train():
    {in_worker}
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
    for step in range(8):
        if step == 4 and dist.get_rank() == 1:
            print("READY", flush=True)
            time.sleep(3600)  # culprit
        model(torch.ones(4)).sum().backward()

ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, runtime_env={runtime_env})
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.getcwd()),
).fit()
"""


def test_accelerate(cluster, jobs):
    script = jobs.write(PREAMBLE + ACCELERATE)
    # --multi_gpu chooses the launcher that GPU jobs use; the script then asks for the CPU.
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, script]
    job = jobs.spawn(cluster.on(1, ["dbgext", "run", "--", *launch]))
    check_hang(cluster, job, script, 1, ["node1"] * 2, on=1)


def test_lightning(cluster, jobs):
    script = jobs.write(PREAMBLE + LIGHTNING)
    job = jobs.spawn(cluster.on(1, ["dbgext", "run", "--", "python", script]))
    check_hang(cluster, job, script, 0, ["node1"] * 3, on=1)


@pytest.mark.parametrize(
    ("in_worker", "runtime_env"),
    [("import dbgext; dbgext.start()", {}), ("", {"worker_process_setup_hook": "dbgext.start"})],
    ids=["start", "setup hook"],
)
def test_ray_train(in_worker, runtime_env, cluster, jobs):
    script = jobs.write(PREAMBLE + RAY.format(in_worker=in_worker, runtime_env=runtime_env))
    folder = tempfile.mkdtemp(prefix="ray")  # Short: it holds unix sockets.
    try:
        variables = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "SPT_NOENV": "1"}
        job = jobs.spawn(cluster.on(1, ["python", script]), env=variables)
        check_hang(cluster, job, script, 1, ["node1"] * 2, on=1)
    finally:
        jobs.kill()
        shutil.rmtree(folder, ignore_errors=True)
