"""Seeded training with DataLoader workers, async collectives and torch.compile. It writes each loss, exactly.

Arguments: ddp or fsdp2; the prefix of the files of losses; and the number of steps, or 0 to run until `finish` exists.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dbgext

kind, prefix, steps = sys.argv[1], sys.argv[2], int(sys.argv[3])
WARM_UP = 700  # Steps that fill the recorder's ring.


class Noise(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(16, 32)


@torch.compile
def error(output, batch):
    return (output - batch.sin()).pow(2).mean()


def build():
    layers = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1)) for _ in range(2)]
    model = torch.nn.Sequential(*layers)
    if kind == "ddp":
        return torch.compile(torch.nn.parallel.DistributedDataParallel(model))
    for module in (*layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def train(log):
    rank, model = dist.get_rank(), build()
    torch.manual_seed(1 + rank)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step, batch in enumerate(torch.utils.data.DataLoader(Noise(), batch_size=None, num_workers=1), 1):
        loss = error(model(batch), batch)
        shared = torch.tensor([loss.item(), float(not steps and os.path.exists("finish"))])
        summing = dist.all_reduce(shared, async_op=True)
        passing = (dist.irecv if rank else dist.isend)(batch[0].clone(), 1 - rank)
        loss.backward()
        summing.wait(), passing.wait()
        optimizer.step(), optimizer.zero_grad()
        print(loss.item().hex(), file=log)
        if step == steps or shared[1]:
            return
        if step == WARM_UP:
            print("READY", flush=True)
        if step >= WARM_UP and not steps:
            time.sleep(0.05)  # Leaves the cores to the clients.


@dbgext.handler
def progress():
    return {"pid": os.getpid(), "threads": torch.get_num_threads()}


dist.init_process_group("gloo")
torch.manual_seed(0)
with open(f"{prefix}{dist.get_rank()}", "w") as file:
    train(file)
dist.destroy_process_group()
