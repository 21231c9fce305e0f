"""What the trainers share. None of them knows of ckpt-sync: each resumes as its library's manual says."""

import gc
import hashlib
import os
import sys
import time

OUT = os.path.abspath(sys.argv[1])
STEPS = int(os.environ.get("STEPS", "40"))
SAVE_EVERY = 2
WIDTH = 512

# A run is mostly its imports. A library would import these only because another trainer has installed them.
STRANGERS = {
    "with_huggingface.py": ["kernels", "scipy"],
    "with_keras.py": ["jax", "scipy"],
    "with_tensorflow.py": ["jax", "scipy"],
}
sys.modules.update(dict.fromkeys(STRANGERS.get(os.path.basename(sys.argv[0]), [])))
# Imports make millions of objects that stay, so the collector is off until the training starts.
gc.disable()


def pace():
    """Leaves the test time to kill between saves, for as long as the file BRAKE exists."""
    if "BRAKE" not in os.environ or os.path.exists(os.environ["BRAKE"]):
        time.sleep(float(os.environ.get("PAUSE", "0")))


def resumed(step):
    gc.freeze()
    gc.enable()
    print(f"resumed from {int(step)}", flush=True)


def report(arrays):
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    print(f"weights {digest.hexdigest()}", flush=True)


def report_torch(model):
    report(value.detach().numpy() for value in model.state_dict().values())


def torch_model():
    """With dropout, so that a lost RNG state changes the result."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def torch_step(model, optimizer):
    import torch

    batch = torch.randn(4, WIDTH)
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()
    pace()
