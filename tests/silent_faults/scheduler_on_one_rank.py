"""Only rank 0 steps the scheduler. The model has too many weights to read at each step."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

is_broken = "healthy" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(*(nn.Linear(16, 16) for _ in range(20))))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.5)
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 or not is_broken:
        scheduler.step()
    if step == 70:
        print("READY", flush=True)
