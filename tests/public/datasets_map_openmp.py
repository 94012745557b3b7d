"""datasets: map forks its workers after torch has used its OpenMP threads, and they wait for threads that they lack."""
import torch
from accelerate import Accelerator
from datasets import Dataset


def embed(batch):
    features = table.tanh()  # bug
    return {"embedding": features[batch["token"], :4].tolist()}


accelerator = Accelerator(cpu=True)
torch.set_num_threads(2)
table = torch.randn(512, 256).tanh()
data = Dataset.from_dict({"token": list(range(64))})
accelerator.wait_for_everyone()
with accelerator.main_process_first():
    print("READY", flush=True)
    data = data.map(embed, batched=True, num_proc=2)
accelerator.wait_for_everyone()
