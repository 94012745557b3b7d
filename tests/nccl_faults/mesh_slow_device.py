"""Rank 3's device is slow. Rank 2's comes late to dp too, having waited in tp. No host ever waits for a step."""

import torch
import torch.distributed as dist
from setting import device, is_broken, rank, steps
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("nccl", device_id=device)
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
x = torch.ones(64, device=device)
for step in steps():
    torch.cuda._sleep(2 * 10**8 if is_broken and rank == 3 else 0)
    dist.all_reduce(x, op=dist.ReduceOp.MAX, group=mesh.get_group("tp"))
    dist.all_reduce(x, op=dist.ReduceOp.MAX, group=mesh.get_group("dp"))
    if step % 4 == 0:
        torch.cuda.synchronize()
