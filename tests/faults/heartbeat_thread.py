"""Each rank's heartbeat goes on in a group of its own, while rank 2's training has stopped."""

import threading
import time

import torch
import torch.distributed as dist


def beat():
    while True:
        dist.all_reduce(torch.ones(1), group=heartbeat)
        time.sleep(0.05)


dist.init_process_group("gloo")
heartbeat = dist.new_group(group_desc="heartbeat")
threading.Thread(target=beat, daemon=True).start()
for step in range(20):
    if step == 10 and dist.get_rank() == 2:
        print("READY", flush=True)
        time.sleep(3600)  # culprit
    dist.all_reduce(torch.ones(8))
