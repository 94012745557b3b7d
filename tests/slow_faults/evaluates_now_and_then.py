"""No fault: rank 0 evaluates after every twelfth step, while the others wait at a barrier."""

import time

import torch
import torch.distributed as dist
from setting import rank, steps

layers = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(3)])
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.0005)
for step in steps():
    time.sleep(0.03)
    model(torch.ones(2, 16)).sum().backward()
    if step % 12 == 0:
        time.sleep(0.5 if rank == 0 else 0)
        dist.barrier()
