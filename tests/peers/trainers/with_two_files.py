"""A hand-written loop that saves its model, pauses, and saves its optimizer. NUMBERED gives each save a folder."""

import glob
import os
import time

import common
import torch

NUMBERED = "NUMBERED" in os.environ
model = common.torch_model()
optimizer = torch.optim.Adam(model.parameters())
folders = sorted(glob.glob(f"{common.OUT}/step_*"), key=lambda folder: int(folder.rsplit("_", 1)[1]))
folder, start = folders[-1] if folders else common.OUT, 0
if folders or os.path.exists(f"{folder}/model.pt"):
    model.load_state_dict(torch.load(f"{folder}/model.pt"))
    saved = torch.load(f"{folder}/optimizer.pt")
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["rng"])
    start = saved["step"]
common.resumed(start)
for step in range(start + 1, common.STEPS + 1):
    common.torch_step(model, optimizer)
    if step % common.SAVE_EVERY == 0:
        folder = f"{common.OUT}/step_{step}" if NUMBERED else common.OUT
        os.makedirs(folder, exist_ok=True)
        torch.save(model.state_dict(), f"{folder}/model.pt")
        print(f"pausing in save {step}", flush=True)
        time.sleep(float(os.environ.get("GATHER", "0")))
        state = {"optimizer": optimizer.state_dict(), "rng": torch.get_rng_state(), "step": step}
        torch.save(state, f"{folder}/optimizer.pt")
common.report_torch(model)
