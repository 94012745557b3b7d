"""DDP training with a DataLoader, and the fault that its argument names."""

import gc
import itertools
import random
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
fault = sys.argv[1]
jitter = random.Random(rank)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        if fault == "dataset" and rank == 1:
            time.sleep(0.15)  # slow read
        return torch.randn(16)


def augment(square=torch.eye(384)):  # noqa: B008
    until = time.monotonic() + 0.15
    while time.monotonic() < until:
        square @ square  # extra work


def collect_garbage():
    until = time.monotonic() + 0.15
    while time.monotonic() < until:
        gc.collect()


if fault == "moving":
    gc.freeze()  # One collection is short, so that the pause has the same length on any machine.
    garbage = [[] for _ in range(50_000)]
model = DistributedDataParallel(torch.nn.Linear(16, 1))
for step, batch in zip(itertools.count(), torch.utils.data.DataLoader(Images())):
    if step == 12 and rank == 0:
        print("READY", flush=True)
    time.sleep(jitter.uniform(0.02, 0.12) if fault == "jitter" else 0.03)
    if fault == "compute" and rank == 2:
        augment()
    if fault == "moving" and step % dist.get_world_size() == rank:
        collect_garbage()
    model(batch).sum().backward()
