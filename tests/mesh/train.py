"""The program of `layout.py`, at its smallest size."""

import os
import queue
import time

import torch
import torch.distributed as dist
from layout import EVALUATING, SMALLEST, STEPS

rank = int(os.environ["RANK"])
torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
dist.init_process_group("nccl", device_id=device)
stage, block, _, _ = SMALLEST.place_of(rank)
groups = {"default_pg": dist.group.WORLD}
for desc in ("tp", "ep", "dp", "pp"):
    for members in dict.fromkeys(SMALLEST.groups_of(each)[desc] for each in range(SMALLEST.size)):
        made = dist.new_group(list(members), group_desc=desc)
        if rank in members:
            groups[desc] = made
x, y = torch.zeros(2, 1024, device=device)


def issue(ops):
    for op in ops:
        group = groups[op.group]
        if op.towards:
            getattr(dist, op.name)(x, rank + op.towards * SMALLEST.stage_size, group=group)
        elif op.name == "all_to_all":
            dist.all_to_all_single(y, x, group=group)
        elif op.name == "broadcast":
            dist.broadcast(x, group=group, group_src=0)
        else:
            dist.all_reduce(x, group=group)


for _ in range(STEPS - 1):
    issue(SMALLEST.step(stage))
    x[0].item()
print("READY", flush=True)
issue(SMALLEST.last_step(rank))
if rank == SMALLEST.absent:
    queue.Queue().get()
while SMALLEST.fate_of(block) == EVALUATING:
    dist.all_reduce(x, group=groups["tp"])
    x[0].item()
    time.sleep(0.2)
x[0].item()
