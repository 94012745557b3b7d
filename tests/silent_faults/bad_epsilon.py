"""Adam divides 0 by 0 on every rank, from finite gradients."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), betas=(0.0, 0.0), eps=0.0)
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    x = torch.randn(8, 16)
    x[:, 3] *= step != 12
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 30:
        print("READY", flush=True)
