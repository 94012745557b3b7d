"""One of rank 1's samples never loads."""

import os
import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Samples:
    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> torch.Tensor:
        if index == 24 and os.environ["RANK"] == "1":
            print("READY", flush=True)
            threading.Event().wait()  # A download that never ends.
        return torch.randn(16)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for batch in DataLoader(Samples(), batch_size=4, num_workers=1):
        dist.all_reduce(batch.sum(0))
    dist.destroy_process_group()
