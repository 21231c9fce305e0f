import os

import common
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


project = common.OUT.removesuffix("/checkpoints")
naming = ProjectConfiguration(project, automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(cpu=True, project_config=naming)
model, progress = common.torch_model(), Progress()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
accelerator.register_for_checkpointing(progress)
if os.path.isdir(f"{project}/checkpoints") and os.listdir(f"{project}/checkpoints"):
    accelerator.load_state()
    naming.iteration = progress.step // common.SAVE_EVERY
common.resumed(progress.step)
while progress.step < common.STEPS:
    common.torch_step(model, optimizer)
    progress.step += 1
    if progress.step % common.SAVE_EVERY == 0:
        accelerator.save_state()
common.report_torch(model)
