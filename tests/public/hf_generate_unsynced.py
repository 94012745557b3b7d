"""transformers: generate() on an FSDP2 model without synced_gpus; rank 2 ends its answer first and stops gathering."""
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

dist.init_process_group("gloo")
torch.manual_seed(0)
config = GPT2Config(vocab_size=48, n_positions=24, n_embd=12, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None)
model, mesh = GPT2LMHeadModel(config).eval(), init_device_mesh("cpu", (dist.get_world_size(),))
for module in (*model.transformer.h, model):
    fully_shard(module, mesh=mesh)
for batch in range(100000):
    is_long = (dist.get_rank(), batch) == (2, 3)
    if is_long:
        print("READY", flush=True)
    prompt = torch.randint(48, (1, 9 if is_long else 4))
    answer = model.generate(prompt, max_length=12, synced_gpus=False)  # bug
    dist.all_reduce(answer.eq(7).sum())
