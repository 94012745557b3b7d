"""Rank 1 waits for the worker of its DataLoader."""

import time

import torch
import torch.distributed as dist
from setting import is_broken, rank, steps


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(0.25 if is_broken and rank == 1 else 0.01)  # culprit
        return index


batches = iter(torch.utils.data.DataLoader(Images(), num_workers=1, collate_fn=list))
for _ in steps():
    next(batches)  # then
    time.sleep(0.05)
    dist.all_reduce(torch.ones(8))
