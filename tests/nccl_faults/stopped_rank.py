"""Rank 1 is stopped by a signal, under DDP."""

import signal

import torch
import torch.distributed as dist
from setting import FAULTY_STEP, device, is_broken, rank, steps
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("nccl")
model = DistributedDataParallel(torch.nn.Linear(16, 16).to(device))
for step in steps():
    if is_broken and rank == 1 and step == FAULTY_STEP:
        signal.raise_signal(signal.SIGSTOP)  # culprit
    loss = model(torch.ones(4, 16, device=device)).sum()
    loss.backward()
    loss.item()
