import os

import common
import torch

model = common.torch_model()
optimizer = torch.optim.Adam(model.parameters())
path, start = os.path.join(common.OUT, "ckpt.pt"), 0
if os.path.exists(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["rng"])
    start = saved["step"]
common.resumed(start)
for step in range(start + 1, common.STEPS + 1):
    common.torch_step(model, optimizer)
    if step % common.SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": torch.get_rng_state()}
        torch.save({**state, "step": step}, path)
common.report_torch(model)
