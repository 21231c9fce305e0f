"""Starts itself under torchrun with two processes, which save only when they get SIGTERM."""

import os
import signal
import socket
import sys

if "RANK" not in os.environ:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", port]
    os.execv(sys.executable, [sys.executable, *launcher, "--local-addr=127.0.0.1", *sys.argv])

import common
import torch
import torch.distributed as dist

stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(common.torch_model())
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(rank)
shared, own, start = f"{common.OUT}/snapshot.pt", f"{common.OUT}/rng_{rank}.pt", 0
if os.path.exists(shared):
    saved = torch.load(shared)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(torch.load(own))
    start = saved["step"]
if rank == 0:
    common.resumed(start)
for step in range(start + 1, common.STEPS + 1):
    common.torch_step(model, optimizer)
    if rank == 0 and step == start + 2:
        print("training", flush=True)
    must_stop = torch.tensor(len(stops))
    dist.all_reduce(must_stop)
    if must_stop:
        torch.save(torch.get_rng_state(), own)
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, shared)
            print(f"saved {step}", flush=True)
        dist.barrier()
        sys.exit(1)
if rank == 0:
    common.report_torch(model)
dist.barrier()
# Gloo's threads can abort an interpreter that is shutting down.
os._exit(0)
