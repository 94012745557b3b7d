"""The wrapper and the optimizer's step are both compiled. A batch of rank 1 holds a NaN."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.compile(DistributedDataParallel(torch.nn.Linear(16, 4)), backend="eager")
optimizer = torch.optim.AdamW(model.parameters())
update = torch.compile(optimizer.step, backend="eager")
torch.manual_seed(1 + rank)
for step in range(10**6):
    time.sleep(0.05)
    loss = model(torch.randn(8, 16) * (torch.nan if (rank, step) == (1, 20) else 1)).square().mean()
    loss.backward()
    update()
    optimizer.zero_grad()
    if step == 40:
        print("READY", flush=True)
