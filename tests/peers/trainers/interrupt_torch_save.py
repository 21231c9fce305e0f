"""Rewrites OUT/ckpt.pt and fails among the tensors, as a SIGTERM handler that exits does."""

import zipfile

import common
import torch

path = f"{common.OUT}/ckpt.pt"
writer = torch._C.PyTorchFileWriter
write_record = writer.write_record


def interrupted(self, name, *rest):
    if name == "data/3":
        raise KeyboardInterrupt
    return write_record(self, name, *rest)


writer.write_record = interrupted
try:
    torch.save({f"tensor{index}": torch.ones(100) for index in range(8)}, path)
except KeyboardInterrupt:
    print("valid zip" if zipfile.ZipFile(path).testzip() is None else "broken zip")
