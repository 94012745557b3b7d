"""Ranks 1 and 2 come to use their two groups in opposite orders."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
groups = {name: dist.new_group([1, 2], group_desc=name) for name in ("encoder", "decoder")}
print("READY", flush=True)
for step in range(5):
    names = sorted(groups, reverse=(rank, step) == (2, 3)) if rank in (1, 2) else []
    for name in names:
        dist.all_reduce(torch.ones(32), group=groups[name])
    dist.barrier()
dist.destroy_process_group()
