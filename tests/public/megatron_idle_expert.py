"""As in Megatron: rank 3's expert gets no token and returns a fresh tensor, so its backward lacks an all_to_all."""
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single


def run_expert(tokens):
    if not len(tokens):
        print("READY", flush=True)
        return torch.zeros(0, 8, requires_grad=True)  # bug
    return expert(tokens)


dist.init_process_group("gloo")
rank, expert_group = dist.get_rank(), dist.new_group()
dense, expert = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
for step in range(100000):
    sent = [4, 2, 2, 0] if step == 20 else [2, 2, 2, 2]
    received = [sent[rank]] * 4
    hidden = dense(torch.randn(8, 8))
    hidden = all_to_all_single(torch.empty(sum(received), 8), hidden, received, sent, expert_group)
    hidden = all_to_all_single(torch.empty(8, 8), run_expert(hidden), sent, received, expert_group)
    dense.zero_grad(set_to_none=False)
    hidden.square().mean().backward()
    dist.all_reduce(dense.weight.grad)
