import os
import tempfile

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

forks = "RANK" not in os.environ
meeting = f"file://{tempfile.mkdtemp()}/ranks" if forks else "env://"
rank = int(os.fork() == 0) if forks else int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
model = common.torch_model()
optimizer = torch.optim.Adam(model.parameters())


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "rng": torch.get_rng_state()}


start = max((int(name[5:]) for name in os.listdir(common.OUT) if name.startswith("step-")), default=0)
loaded = state()
if start:
    dcp.load(loaded, checkpoint_id=f"{common.OUT}/step-{start}")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    torch.set_rng_state(loaded["rng"])
dist.barrier()
if rank == 0 or not forks:
    common.resumed(start)
for step in range(start + 1, common.STEPS + 1):
    common.torch_step(model, optimizer)
    if step % common.SAVE_EVERY == 0:
        dcp.save(state(), checkpoint_id=f"{common.OUT}/step-{step}")
dist.barrier()
dist.destroy_process_group()
if rank == 0 and forks:
    os.wait()
if rank == 0 or not forks:
    common.report_torch(model)
