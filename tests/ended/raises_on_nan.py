"""A gradient of rank 1 is NaN. Every rank then refuses the reduced gradients, and raises."""
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
print("READY", flush=True)
for step in range(100):
    time.sleep(0.02)
    loss = (model(torch.randn(8, 16)).square() * ((rank, step) != (1, 30))).mean().sqrt()
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
dist.destroy_process_group()
