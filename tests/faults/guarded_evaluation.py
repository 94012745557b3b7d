"""Rank 0 alone evaluates, on one line as with a library. Its first collective happens to fit the others' next."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
count, scores = torch.ones(1), [torch.empty(8) for _ in range(dist.get_world_size())]
for step in range(8):
    if step == 5 and dist.get_rank() == 0:
        print("READY", flush=True)
        dist.all_reduce(count), dist.all_gather(scores, torch.ones(8))  # culprit
    dist.all_reduce(count)
    model(torch.ones(4)).sum().backward()
