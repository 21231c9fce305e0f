"""What --delta changes: the bytes that reach a follower, and the time from a save to its install."""

import os
import random
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from link import MB
from results import Row
from rig import Rig
from scenarios import await_step, job, peak_mib
from workloads import Workload

Save = Callable[[Workload, Path, int], None]


def nudge(workload: Workload, folder: Path, step: int) -> None:
    """The step before, with one 16-bit value in a hundred moved by a unit or two."""
    for old, new in zip(workload.paths(folder, step - 1), workload.paths(folder, step), strict=True):
        data = bytearray(old.read_bytes())
        values = memoryview(data).cast("H")
        for place in random.sample(range(len(values)), len(values) // 100):
            values[place] = (values[place] + random.choice((-2, -1, 1, 2))) % 2**16
        new.write_bytes(data)


def timed(rig: Rig, workload: Workload, flags: list[str], save: Save, overlaps: bool) -> dict[str, float]:
    """Of the last save. If it `overlaps`, it comes as soon as the follower has the one before."""
    link, last = rig.links["s3"], 4 if overlaps else 3
    with job(rig, 1, "s3", flags) as (trainer, _, workers, ids):
        workload.save(trainer, 2)
        await_step(workers, 2)
        rig.run([rig.binary, "flush", trainer], None)
        draft = rig.folder()
        for path in workload.paths(trainer, 2):
            shutil.copy(path, draft)
        for step in range(3, last + 1):
            save(workload, draft, step)
        os.sync()
        # At any point between two polls.
        time.sleep(2 + random.random())
        for step in range(3, last + 1):
            for path in workload.paths(draft, step):
                path.rename(trainer / path.name)
            link.take()
            started = time.monotonic()
            workload.seal(trainer, step)
            await_step(workers, step)
        figures = {"wall_seconds": time.monotonic() - started, "down_percent": 100 * link.take().down / workload.size}
        rig.run([rig.binary, "flush", trainer], None)
        figures["until_full_copy"] = max(figures["wall_seconds"], time.monotonic() - started)
        workload.check(trainer, workers[0], last)
        shutil.rmtree(draft)
        return {**figures, "publisher_mib": peak_mib(ids[0]), "follower_mib": peak_mib(ids[1])}


def delta(rig: Rig, scale: float) -> Iterator[Row]:
    workload = Workload(1, 1000 * MB).scaled(scale)
    cases: list[tuple[str, Save, bool]] = [
        ("1% of the values moved", nudge, False),
        ("the same, right after another save", nudge, True),
        ("every byte new", Workload.write, False),
    ]
    for case, save, overlaps in cases:
        for flags in [], ["--delta"]:
            figures = timed(rig, workload, flags, save, overlaps)
            yield Row("delta", f"{workload.size / MB:g} MB, {case}", " ".join(["ckpt-sync", *flags]), figures)
