"""Lightning in mixed precision, told to add no distributed sampler."""
import sys
import time

import lightning as L
import torch

is_broken = "healthy" not in sys.argv


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def training_step(self, batch, index):
        time.sleep(0.01)
        if self.global_step == 45:
            print("READY", flush=True)
        return self.layer(batch).square().mean()


L.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(2400, 8), batch_size=4)
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", precision="bf16-mixed", max_epochs=10000, logger=False, enable_progress_bar=False, enable_checkpointing=False, use_distributed_sampler=not is_broken)
trainer.fit(Model(), loader)
