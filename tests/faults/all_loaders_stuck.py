"""On every rank a worker waits for a lock that was held when it was forked. The twin's workers compute instead."""

import sys
import threading

import torch
import torch.distributed as dist

is_broken = "healthy" not in sys.argv
lock = threading.Lock()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if is_broken:
            lock.acquire()
        return torch.tensor(sum(range(10**10)))


dist.init_process_group("gloo")
dist.barrier()
lock.acquire()
print("READY", flush=True)
for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
    dist.all_reduce(batch)
