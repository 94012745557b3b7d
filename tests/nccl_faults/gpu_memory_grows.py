"""Rank 1 keeps a tensor on its GPU from every step."""

import os
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []
for step in range(3000):
    time.sleep(0.05)
    model(torch.ones(8, 16, device="cuda")).sum().backward()
    optimizer.step()
    if rank == 1:
        kept.append(torch.empty(2**19, device="cuda"))
    if step == 400:
        print("READY", flush=True)
