"""Lightning's DDP strategy, which starts the second rank itself, logs across ranks and saves a checkpoint."""

import lightning
import tiny
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = tiny.model()

    def training_step(self, batch):
        loss = tiny.loss_of(self.network, batch)
        self.log("loss", loss, sync_dist=True)
        tiny.report(self.all_gather(loss.detach()).mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_progress_bar=False
)
trainer.fit(Module(), torch.utils.data.DataLoader(tiny.samples(), tiny.BATCH))
