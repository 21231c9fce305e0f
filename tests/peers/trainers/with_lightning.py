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
        # Where a preemption falls changes nothing: the third epoch is the best, and the first comes second.
        self.log("rank", {2: 0.0, 0: 1.0}.get(self.current_epoch, 100.0 - self.current_epoch))
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


last = "link" if os.environ.get("SAVE_LAST") == "link" else True
monitor = os.environ.get("MONITOR")
saver = ModelCheckpoint(common.OUT, save_last=last, monitor=monitor)
callbacks = [saver]
if "BEST" in os.environ:
    # With a monitor, `last.ckpt` moves on only with the top two, so a second callback saves every epoch.
    saver = ModelCheckpoint(common.OUT, filename="best-{epoch}", monitor="rank", save_top_k=2)
    callbacks = [saver, ModelCheckpoint(common.OUT, save_last=True)]
trainer = lightning.Trainer(
    max_epochs=common.STEPS // common.SAVE_EVERY,
    callbacks=callbacks,
    accelerator="cpu",
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(range(common.SAVE_EVERY)), ckpt_path="last")
print("best", os.path.basename(saver.best_model_path) if os.path.exists(saver.best_model_path) else "none")
if "BEST" in os.environ:
    print("top", *sorted(os.path.basename(path) for path in saver.best_k_models if os.path.exists(path)))
    model = Model.load_from_checkpoint(saver.best_model_path)
common.report_torch(model)
