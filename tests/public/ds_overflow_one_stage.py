"""As in DeepSpeed's pipeline: fp16 overflows on stage 1 alone, which skips an optimizer step that communicates."""
import torch
import torch.distributed as dist


def relay(tensor, source, target):
    if 0 <= source < size:
        dist.recv(tensor, source)
    if 0 <= target < size:
        dist.send(tensor, target)
    return tensor


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
weight = torch.ones(8)
for step in range(100000):
    activation = relay(torch.ones(8), rank - 1, rank + 1)
    gradient = relay(torch.ones(8), rank + 1, rank - 1) * activation
    scaled = (gradient * (100 if (rank, step) == (1, 20) else 1) * 1024).half()
    if not scaled.isfinite().all():  # bug
        print("READY", flush=True)
        continue
    norm = gradient.square().sum()
    dist.all_reduce(norm)
    weight -= 0.01 * gradient / norm.sqrt()
