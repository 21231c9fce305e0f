"""What is measured of ckpt-sync alone: latency, memory, growth, and the bytes that reuse saves."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from link import MB, SHAPES
from results import Row
from rig import Rig
from tools import ckpt_sync
from transfers import round_trip
from workloads import WORKLOADS, Workload

TOOL = "ckpt-sync"
SMALL = Workload(1, 1000)


def await_step(folders: list[Path], step: int) -> None:
    deadline = time.monotonic() + 300
    for state in (folder / "checkpoint" for folder in folders):
        while not (state.exists() and f'"ckpt-{step}"' in state.read_text().splitlines()[0]):
            if time.monotonic() > deadline:
                raise SystemExit(f"error: step {step} did not reach {state.parent}")
            time.sleep(0.005)


@contextlib.contextmanager
def job(
    rig: Rig, followers: int, link: str | None, flags: Sequence[str] = ()
) -> Iterator[tuple[Path, str, list[Path], list[int]]]:
    """A trainer's folder, its URL, its workers' folders, and the daemons' ids, once step 1 has arrived."""
    trainer, workers = SMALL.save(rig.folder()), [rig.folder() for _ in range(followers)]
    with rig.bucket() as bucket, contextlib.ExitStack() as stack:
        url = f"s3://{bucket}/run"
        ids = [stack.enter_context(rig.daemon(["publish", trainer, url, *flags], link))]
        ids += [stack.enter_context(rig.daemon(["follow", url, worker], link)) for worker in workers]
        await_step(workers, 1)
        yield trainer, url, workers, ids
    for folder in trainer, *workers:
        shutil.rmtree(folder)


def commit(rig: Rig, scale: float) -> Iterator[Row]:
    """A publisher that is already running has probed the store and taken the lease."""
    for name in "1 GB file", "8 x 128 MB":
        workload, copy = WORKLOADS[name].scaled(scale), rig.folder()
        with job(rig, 0, "s3") as (trainer, url, _, _):
            rig.run([rig.binary, "wait", url, "--for=checkpoint", "--timeout=1m"], None)
            workload.write(trainer, 2)
            os.sync()
            workload.seal(trainer, 2)
            wall = rig.run([rig.binary, "flush", trainer], None).wall_seconds
            rig.run([rig.binary, "pull", url, copy], None)
            workload.check(trainer, copy, 2)
        shutil.rmtree(copy)
        figures = {"wall_seconds": wall, "link_percent": 100 * workload.size / wall / SHAPES["s3"].total_rate}
        yield Row("commit", f"{workload.files} x {workload.file_bytes / MB:g} MB, save to commit", TOOL, figures)


def latency(rig: Rig, scale: float) -> Iterator[Row]:
    workload = Workload(1, 64 * MB).scaled(scale)
    for followers in 1, 16:
        with job(rig, followers, "s3") as (trainer, _, workers, _):
            for step in range(2, 5):
                workload.write(trainer, step)
                os.sync()
                # At any point between two polls.
                time.sleep(1 + int.from_bytes(os.urandom(1)) / 256)
                started = time.monotonic()
                workload.seal(trainer, step)
                await_step(workers, step)
                wall = time.monotonic() - started
                at_link_speed = (1 + followers) * workload.size / SHAPES["s3"].total_rate
                for worker in workers:
                    workload.check(trainer, worker, step)
                case = f"save to install, {workload.size / MB:g} MB, {followers} following"
                yield Row("latency", case, TOOL, {"wall_seconds": wall, "at_link_speed": at_link_speed})


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def idle(rig: Rig, scale: float) -> Iterator[Row]:
    workload, seconds = Workload(1, 256 * MB).scaled(scale), 20 * scale
    with job(rig, 1, None) as (trainer, _, workers, ids):
        workload.save(trainer, 2)
        await_step(workers, 2)
        time.sleep(seconds)
        before = [cpu_seconds(process) for process in ids]
        time.sleep(seconds)
        for role, process, used in zip(["publisher", "follower"], ids, before, strict=True):
            pages = Path(f"/proc/{process}/statm").read_text().split()[1:3]
            resident, program = (int(count) * os.sysconf("SC_PAGE_SIZE") / 2**20 for count in pages)
            core_percent = 100 * (cpu_seconds(process) - used) / seconds
            figures = {"resident_mib": resident, "of_that_code": program, "core_percent": core_percent}
            yield Row("idle", f"a {role}, after {workload.size / MB:g} MB", TOOL, figures)


def growth(rig: Rig, scale: float) -> Iterator[Row]:
    for whole in Workload(1, 10_000 * MB), Workload(50_000, 2000):
        for workload in whole.scaled(scale / 10), whole.scaled(scale):
            source = workload.save(rig.folder())
            for direction, figures in round_trip(rig, ckpt_sync(rig), workload, source, None).items():
                yield Row("growth", f"{workload.files:,} x {workload.file_bytes:,} B, {direction}", TOOL, figures)
            shutil.rmtree(source)


def history(rig: Rig, scale: float) -> Iterator[Row]:
    """The trainer keeps one checkpoint, and the bucket all."""
    trainer, link, sample = rig.folder(), rig.links["loopback"], 20
    with rig.bucket() as bucket, rig.daemon(["publish", trainer, f"s3://{bucket}/run"], "loopback") as process:
        rig.run([rig.binary, "wait", trainer, "--for=ready", "--timeout=1m"], None)

        def save(steps: range) -> None:
            for step in steps:
                SMALL.save(trainer, step)
                rig.run([rig.binary, "flush", trainer], None)
                for old in trainer.glob(f"ckpt-{step - 1}.*"):
                    old.unlink()

        next_step = 1
        for kept in round(100 * scale), round(1000 * scale):
            save(range(next_step, kept))
            next_step = max(next_step, kept) + sample
            link.take()
            used = cpu_seconds(process)
            save(range(next_step - sample, next_step))
            totals = {"cpu_seconds": cpu_seconds(process) - used, **asdict(link.take())}
            yield Row("history", f"one commit after {kept:,}", TOOL, {n: v / sample for n, v in totals.items()})


def reuse(rig: Rig, scale: float) -> Iterator[Row]:
    workload, link = Workload(1, 400 * MB).scaled(scale), rig.links["s3"]
    tool, trainer, worker = ckpt_sync(rig), workload.save(rig.folder()), rig.folder()
    with rig.bucket() as bucket:
        rig.run(tool.up(trainer, bucket), None)
        rig.run(tool.down(worker, bucket), None)
        frozen = workload.size * 3 // 4
        kept = workload.paths(trainer, 1)[0].read_bytes()[:frozen]
        workload.paths(trainer, 2)[0].write_bytes(kept + os.urandom(workload.size - frozen))
        workload.seal(trainer, 2)
        for direction, command in ("up", tool.up(trainer, bucket)), ("down", tool.down(worker, bucket)):
            os.sync()
            link.take()
            figures = asdict(rig.run(command, "s3"))
            figures["crossed_percent"] = 100 * getattr(link.take(), direction) / workload.size
            yield Row("reuse", f"{workload.size / MB:g} MB, three quarters frozen, {direction}", TOOL, figures)
    workload.check(trainer, worker, 2)
    for folder in trainer, worker:
        shutil.rmtree(folder)


SCENARIOS: dict[str, Callable[[Rig, float], Iterator[Row]]] = {
    scenario.__name__: scenario for scenario in (commit, latency, idle, growth, history, reuse)
}
