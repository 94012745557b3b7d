"""As in torchtitan: rank 1's batch has no image, so it skips the vision encoder that FSDP2 must gather on all ranks."""
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.decoder = torch.nn.Linear(12, 12), torch.nn.Linear(12, 12)

    def forward(self, text, image):
        if image is not None:  # bug
            text = text + self.vision(image)
        return self.decoder(text)


dist.init_process_group("gloo")
model, mesh = Model(), init_device_mesh("cpu", (dist.get_world_size(),))
for module in (model.vision, model.decoder, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(100000):
    image = torch.randn(4, 12)
    if (dist.get_rank(), step) == (1, 10):
        image = None
        print("READY", flush=True)
    loss = model(torch.randn(4, 12), image).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
