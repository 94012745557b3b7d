"""The learning rate is lowered inside the block that only rank 0 runs."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(dist.get_rank())
print("READY", flush=True)
for step in range(100_000):
    time.sleep(0.02)
    loss = model(torch.randn(8, 16)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step == 39:
        print("The warm-up is over.")
        optimizer.param_groups[0]["lr"] = 0.001
dist.destroy_process_group()
