"""Deterministic DDP training with async collectives and Python in backward. It ends when the file `stop` appears.

With a number of steps as its argument it runs that many instead. Either way it prints a digest of all its losses.
"""

import hashlib
import itertools
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, side_group = dist.get_rank(), dist.new_group()
torch.manual_seed(rank)
model = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
digest, work, votes = hashlib.sha256(), None, torch.zeros(4096)
for step in itertools.count(1):
    loss = model(torch.randn(32, 64)).sub(1).pow(2).mean()
    loss.register_hook(lambda gradient: gradient * 1)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    digest.update(loss.item().hex().encode())
    if work and work.wait() and votes[0] and len(sys.argv) == 1:
        break
    if sys.argv[1:] == [str(step)]:
        break
    votes = torch.full([4096], float(os.path.exists("stop")))
    work = dist.all_reduce(votes, group=side_group, async_op=True)  # In flight for the whole of the next step.
    if step == 5 and rank == 0:
        print("READY", flush=True)
print(f"DONE rank={rank} steps={step} losses={digest.hexdigest()}\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
