"""No fault: receives are posted long before they are needed, and a thread listens for an order that never comes."""

import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
control = dist.new_group()
if dist.get_rank():
    stop = dist.irecv(torch.ones(1), 0)
    threading.Thread(target=dist.recv, args=[torch.ones(1), 0, control], daemon=True).start()
    time.sleep(0.3)
for _ in range(5):
    dist.all_reduce(torch.ones(8))
print("READY", flush=True)
time.sleep(3600)
