"""From step 30, all data of rank 0 is NaN. The scaler keeps it from the weights, and no step is made."""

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
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4)))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=5)
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.01)
    x = torch.randn(8, 16)
    if rank == 0 and (step >= 30 if is_broken else step % 30 == 29):
        x[0, 0] = torch.nan
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(x).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step == 60:
        print("READY", flush=True)
