"""On a 2x2 mesh with tensor parallelism, rank 1 reads from a socket that stays silent."""

import socket

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 8))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
feed, _server = socket.socketpair()
for step in range(8):
    if step == 4 and dist.get_rank() == 1:
        print("READY", flush=True)
        feed.recv(1)  # culprit
    loss = model(torch.ones(4, 16)).sum()
    loss.backward()
    dist.all_reduce(loss.detach(), group=mesh.get_group("dp"))
