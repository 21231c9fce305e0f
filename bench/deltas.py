"""What --delta changes: the bytes that reach a follower, and the time from a save to its install."""

import hashlib
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from link import MB
from results import Row
from rig import Rig
from scenarios import await_step, job, peak_mib
from workloads import Workload

FRAME_BYTES = 2**20
Save = Callable[[Workload, Path, int], None]


def nudge(workload: Workload, folder: Path, step: int) -> None:
    """The step before, with one 16-bit value in a hundred moved by a unit or two."""
    for old, new in zip(workload.paths(folder, step - 1), workload.paths(folder, step), strict=True):
        data = bytearray(old.read_bytes())
        values = memoryview(data).cast("H")
        for place in random.sample(range(len(values)), len(values) // 100):
            values[place] = (values[place] + random.choice((-2, -1, 1, 2))) % 2**16
        new.write_bytes(data)


@dataclass(frozen=True)
class Case:
    name: str
    save: Save
    # Whether the save comes as soon as the follower has the one before.
    overlaps: bool = False
    is_warm: bool = True
    # Whether the full copy is held back, so that the follower has the cores to itself, as on a machine of its own.
    pauses_publisher: bool = False

    @property
    def has_baseline(self) -> bool:
        """Without --delta, the variants of a save take as long as the save itself."""
        return self.is_warm and not self.overlaps and not self.pauses_publisher


CASES = [
    Case("1% of the values moved", nudge),
    Case("the same, with the publisher paused once the delta is there", nudge, pauses_publisher=True),
    Case("the same, with cold memory", nudge, is_warm=False),
    Case("the same, right after another save", nudge, overlaps=True),
    Case("every byte new", Workload.write),
]


def warm(files: list[Path], spare_bytes: int) -> None:
    """Undoes what a virtual machine may do within seconds: drop cached files, and give free memory to its host."""
    for path in files:
        with path.open("rb") as file:
            while file.read(8 * MB):
                pass
    spare = b"x" * spare_bytes
    del spare


def timed(rig: Rig, workload: Workload, flags: list[str], case: Case) -> dict[str, float]:
    """Of the last save."""
    link, last = rig.links["s3"], 4 if case.overlaps else 3
    with job(rig, 1, "s3", flags) as (trainer, _, workers, ids):
        workload.save(trainer, 2)
        await_step(workers, 2)
        rig.run([rig.binary, "flush", trainer], None)
        draft = rig.folder()
        for path in workload.paths(trainer, 2):
            shutil.copy(path, draft)
        for step in range(3, last + 1):
            case.save(workload, draft, step)
        os.sync()
        # At any point between two polls.
        time.sleep(2 + random.random())
        for step in range(3, last + 1):
            if case.is_warm:
                bases = [*workload.paths(trainer, step - 1), *workload.paths(workers[0], step - 1)]
                warm([*bases, *workload.paths(draft, step)], 2 * workload.size)
            for path in workload.paths(draft, step):
                path.rename(trainer / path.name)
            link.take()
            started = time.monotonic()
            workload.seal(trainer, step)
            if case.pauses_publisher:
                while not any((workers[0] / ".ckpt-sync/staging").iterdir()):
                    time.sleep(0.005)
                os.kill(ids[0], signal.SIGSTOP)
            try:
                await_step(workers, step)
            finally:
                os.kill(ids[0], signal.SIGCONT)
        figures = {"wall_seconds": time.monotonic() - started, "down_percent": 100 * link.take().down / workload.size}
        rig.run([rig.binary, "flush", trainer], None)
        figures["until_full_copy"] = max(figures["wall_seconds"], time.monotonic() - started)
        workload.check(trainer, workers[0], last)
        shutil.rmtree(draft)
        return {**figures, "publisher_mib": peak_mib(ids[0]), "follower_mib": peak_mib(ids[1])}


def least_work(rig: Rig, workload: Workload) -> dict[str, float]:
    """What no delta can do without, on all cores and with no network. The publisher reads both versions and hashes the
    new one. The follower reads the old one, and hashes, writes and syncs the new one."""
    folder = workload.save(rig.folder(), 2)
    workload.write(folder, 3)
    [old], [new] = workload.paths(folder, 2), workload.paths(folder, 3)
    os.sync()
    warm([old, new], 2 * workload.size)
    with old.open("rb") as base, new.open("rb") as save, (folder / "copy").open("wb") as copy:

        def publish(offset: int) -> None:
            os.pread(base.fileno(), FRAME_BYTES, offset)
            hashlib.sha256(os.pread(save.fileno(), FRAME_BYTES, offset))

        def follow(offset: int) -> None:
            frame = os.pread(base.fileno(), FRAME_BYTES, offset)
            hashlib.sha256(frame)
            os.pwrite(copy.fileno(), frame, offset)
            # On Linux this has the disk begin on it, so that the sync overlaps the rest.
            os.posix_fadvise(copy.fileno(), offset, len(frame), os.POSIX_FADV_DONTNEED)

        started, ends = time.monotonic(), []
        for work in publish, follow:
            with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
                list(pool.map(work, range(0, workload.size, FRAME_BYTES)))
            os.fsync(copy.fileno())
            ends.append(time.monotonic() - started)
    shutil.rmtree(folder)
    return {"wall_seconds": ends[1], "publisher_seconds": ends[0]}


def delta(rig: Rig, scale: float) -> Iterator[Row]:
    workload = Workload(1, 1000 * MB).scaled(scale)
    yield Row("delta", f"{workload.size / MB:g} MB, read, hashed and written", "Python", least_work(rig, workload))
    for case in CASES:
        for flags in [[], ["--delta"]] if case.has_baseline else [["--delta"]]:
            figures = timed(rig, workload, flags, case)
            yield Row("delta", f"{workload.size / MB:g} MB, {case.name}", " ".join(["ckpt-sync", *flags]), figures)
