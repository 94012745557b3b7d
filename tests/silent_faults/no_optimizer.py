"""The job updates its weights by hand. A gradient of rank 1 is NaN, and one pass later every rank's loss is."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(torch.nn.Linear(16, 4))
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.05)
    model.zero_grad()
    (model(torch.randn(8, 16)).square() * ((rank, step) != (1, 20))).mean().sqrt().backward()
    for weight in model.parameters():
        weight.data.sub_(weight.grad, alpha=0.01)
    if step == 40:
        print("READY", flush=True)
