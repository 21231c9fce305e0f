import os

import common
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = common.torch_model()

    def on_train_start(self):
        common.resumed(self.global_step)

    def training_step(self, _):
        # Lightning saves no RNG state.
        torch.manual_seed(self.global_step)
        batch = torch.randn(4, common.WIDTH)
        common.pace()
        self.log("lateness", float(self.global_step))
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


last = "link" if os.environ.get("SAVE_LAST") == "link" else True
monitor = os.environ.get("MONITOR")
saver = ModelCheckpoint(common.OUT, save_last=last, monitor=monitor)
trainer = lightning.Trainer(
    max_epochs=common.STEPS // common.SAVE_EVERY,
    callbacks=[saver],
    accelerator="cpu",
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(range(common.SAVE_EVERY)), ckpt_path="last")
print("best", os.path.basename(saver.best_model_path) if os.path.exists(saver.best_model_path) else "none")
common.report_torch(model)
