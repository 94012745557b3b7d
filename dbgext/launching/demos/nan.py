"""One sample of rank 2 is all zeros, and is divided by its own spread."""

import time

import torch
import torch.distributed as dist


def load_batch(step: int) -> torch.Tensor:
    time.sleep(0.02)
    samples = torch.randn(8, 16)
    if (dist.get_rank(), step) == (2, 40):
        samples[5] = 0
    return samples / samples.std(dim=1, keepdim=True)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(dist.get_rank())
print("READY", flush=True)
for step in range(100_000):
    batch = load_batch(step)
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
