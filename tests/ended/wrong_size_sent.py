"""Rank 0 sends more than rank 1 expects, and gloo aborts rank 1."""
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
print("READY", flush=True)
if rank == 0:
    dist.send(torch.ones(4096), 1)  # culprit
elif rank == 1:
    dist.recv(torch.ones(8), 0)
dist.barrier()
