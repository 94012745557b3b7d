"""datasets: split_dataset_by_node deals out whole shards; rank 1's is shorter, so it leaves DDP's epoch early."""
import torch
import torch.distributed as dist
from datasets import IterableDataset
from datasets.distributed import split_dataset_by_node


def read(lengths):
    for length in lengths:
        yield from ({"x": torch.randn(8)} for _ in range(length))


dist.init_process_group("gloo")
stream = IterableDataset.from_generator(read, gen_kwargs={"lengths": [80, 64, 80]})
stream = split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size())  # bug
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(1000):
    for batch in torch.utils.data.DataLoader(stream, batch_size=4):
        model(batch["x"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    print("READY", flush=True)
    dist.barrier()
