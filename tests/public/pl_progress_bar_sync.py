"""Lightning: the progress bar, on rank 0 alone, reduces the epoch's metrics before a hook in which all ranks gather."""
import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        if self.trainer.is_last_batch:
            print("READY", flush=True)
        return loss

    def on_train_epoch_end(self):
        self.norms = self.all_gather(self.layer.weight.norm())


loader = torch.utils.data.DataLoader(torch.randn(240, 8), batch_size=4)
trainer = L.Trainer(accelerator="cpu", devices=3, strategy="ddp", max_epochs=10000, logger=False, callbacks=[TQDMProgressBar()])
trainer.fit(Model(), loader)  # bug
