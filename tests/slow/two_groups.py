"""Tensor-parallel pairs inside data-parallel pairs. The ranks in the argument are slow before the first of the two."""

import itertools
import sys
import time

import torch
import torch.distributed as dist


def forward():
    if str(rank) in sys.argv[1]:
        time.sleep(0.15)  # slow layer
    time.sleep(0.03)


dist.init_process_group("gloo")
rank = dist.get_rank()
tp = [dist.new_group(ranks, group_desc="tp") for ranks in ([0, 1], [2, 3])][rank // 2]
dp = [dist.new_group(ranks, group_desc="dp") for ranks in ([0, 2], [1, 3])][rank % 2]
for step in itertools.count():
    if step == 8 and rank == 0:
        print("READY", flush=True)
    forward()
    dist.all_reduce(torch.ones(8), group=tp)
    dist.all_reduce(torch.ones(8), group=dp)
