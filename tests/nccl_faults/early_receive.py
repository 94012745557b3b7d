"""No fault: a receive is posted long before it is needed, and both ranks then work by themselves."""

import torch
import torch.distributed as dist
from setting import device, rank, ready

dist.init_process_group("nccl")
x = torch.ones(64, device=device)
(dist.recv if rank else dist.send)(x, 1 - rank)
if rank:
    order = dist.irecv(x.clone(), 0)
ready()
while True:
    torch.cuda._sleep(10**8)
    torch.cuda.current_stream().synchronize()
