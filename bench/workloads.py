"""Checkpoints of random bytes, as TensorFlow names them, and the check that a copy has the same."""

import filecmp
import os
from dataclasses import dataclass
from pathlib import Path

from link import MB


@dataclass(frozen=True)
class Workload:
    files: int
    file_bytes: int
    # A name that each save rewrites costs ckpt-sync a copy inside the store.
    has_fixed_name: bool = False

    @property
    def size(self) -> int:
        return self.files * self.file_bytes

    @property
    def is_small(self) -> bool:
        return self.file_bytes < MB

    def scaled(self, share: float) -> "Workload":
        if self.is_small:
            return Workload(round(self.files * share), self.file_bytes, self.has_fixed_name)
        return Workload(self.files, round(self.file_bytes * share), self.has_fixed_name)

    def paths(self, folder: Path, step: int) -> list[Path]:
        if self.has_fixed_name:
            return [folder / f"weights-{n}.dat" for n in range(self.files)]
        return [folder / f"ckpt-{step}.data-{n:05}-of-{self.files:05}" for n in range(self.files)]

    def write(self, folder: Path, step: int = 1) -> None:
        """All but the state file."""
        for path in self.paths(folder, step):
            with path.open("wb") as file:
                for start in range(0, self.file_bytes, 8 * MB):
                    file.write(os.urandom(min(8 * MB, self.file_bytes - start)))

    def seal(self, folder: Path, step: int = 1) -> None:
        if not self.has_fixed_name:
            (folder / f"ckpt-{step}.index").write_text("index")
            (folder / "checkpoint").write_text(f'model_checkpoint_path: "ckpt-{step}"\n')

    def save(self, folder: Path, step: int = 1) -> Path:
        self.write(folder, step)
        self.seal(folder, step)
        return folder

    def check(self, original: Path, copy: Path, step: int = 1) -> None:
        for path in self.paths(original, step):
            if not filecmp.cmp(path, copy / path.name, shallow=False):
                raise SystemExit(f"error: {copy / path.name} differs from {path}")


WORKLOADS = {
    "1 GB file": Workload(1, 1000 * MB),
    "8 x 128 MB": Workload(8, 128 * MB),
    "5,000 x 20 kB": Workload(5000, 20_000),
    "1 GB, fixed name": Workload(1, 1000 * MB, has_fixed_name=True),
}
