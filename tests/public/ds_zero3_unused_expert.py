"""As in DeepSpeed's ZeRO-3: a hook on each expert reduces its gradient, and rank 2 routes no token to one expert."""
import torch
import torch.distributed as dist


def reduce_gradient(parameter):
    dist.reduce_scatter_tensor(torch.empty(parameter.numel() // size), parameter.grad.flatten())
    parameter.grad = None


dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
experts = [torch.randn(6, 6, requires_grad=True) for _ in range(4)]
for expert in experts:
    expert.register_post_accumulate_grad_hook(reduce_gradient)
for step in range(100000):
    tokens, routes = torch.randn(12, 6), torch.arange(12) % 4
    if (rank, step) == (2, 20):
        routes[routes == 1] = 0
        print("READY", flush=True)
    loss = sum((tokens[routes == index] @ experts[index]).square().sum() for index in routes.unique())  # bug
    loss.backward()
    shard = experts[0].detach().flatten().chunk(size)[rank]
    dist.all_gather_into_tensor(torch.empty(36), shard)
