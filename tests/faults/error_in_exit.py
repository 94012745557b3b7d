"""One of two ranks raises inside a context that ends with a barrier. By its calls alone it would be a tie."""

import torch
import torch.distributed as dist


class Synchronised:
    def __enter__(self):
        pass

    def __exit__(self, *error):
        dist.barrier()


dist.init_process_group("gloo")
with Synchronised():
    for step in range(8):
        print("READY" if step == 5 else "", flush=True)
        scale = 1 / (step != 5 or dist.get_rank() != 1)
        dist.all_reduce(torch.ones(8) * scale)
