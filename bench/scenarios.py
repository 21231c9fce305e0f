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
    rig: Rig, followers: int, link: str | None, flags: Sequence[str] = (), follower_flags: Sequence[str] = ()
) -> Iterator[tuple[Path, str, list[Path], list[int]]]:
    """A trainer's folder, its URL, its workers' folders, and the daemons' ids, once step 1 has arrived."""
    trainer, workers = SMALL.save(rig.folder()), [rig.folder() for _ in range(followers)]
    with rig.bucket() as bucket, contextlib.ExitStack() as stack:
        url = f"s3://{bucket}/run"
        ids = [stack.enter_context(rig.daemon(["publish", trainer, url, *flags], link))]
        ids += [stack.enter_context(rig.daemon(["follow", url, worker, *follower_flags], link)) for worker in workers]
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
    for workload in Workload(1, 64 * MB).scaled(scale), WORKLOADS["8 x 128 MB"].scaled(scale):
        with job(rig, 1, "s3") as (trainer, _, workers, _):
            for step in range(2, 5):
                workload.write(trainer, step)
                os.sync()
                # At any point between two polls.
                time.sleep(1 + int.from_bytes(os.urandom(1)) / 256)
                started = time.monotonic()
                workload.seal(trainer, step)
                await_step(workers, step)
                wall = time.monotonic() - started
                workload.check(trainer, workers[0], step)
                figures = {"wall_seconds": wall, "transfers": wall * SHAPES["s3"].total_rate / workload.size}
                yield Row(
                    "latency", f"save to install, {workload.files} x {workload.file_bytes / MB:g} MB", TOOL, figures
                )


def round_trips(rig: Rig, _: float) -> Iterator[Row]:
    """On a link that has only a long delay. The one round trip of the data itself is not counted."""
    tool, workload, trainer = ckpt_sync(rig), Workload(1, 12 * MB), rig.folder()
    with rig.bucket() as bucket:
        for step, case in enumerate(["the first push", "a later push"], 1):
            workload.save(trainer, step)
            for name, command in (case, tool.up(trainer, bucket)), ("pull", tool.down(rig.folder(), bucket)):
                trips = rig.run(command, "moon").wall_seconds // SHAPES["moon"].first_byte_seconds - 1
                yield Row("round_trips", name, TOOL, {"in_series": trips})


def writes(rig: Rig, scale: float) -> Iterator[Row]:
    workload = Workload(1, 2000 * MB).scaled(scale)
    source = workload.save(rig.folder())
    figures = round_trip(rig, ckpt_sync(rig), workload, source, "s3")["up"]
    shutil.rmtree(source)
    yield Row("writes", f"push of {workload.size / MB:,g} MB", TOOL, figures)


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def idle(rig: Rig, scale: float) -> Iterator[Row]:
    """The second wait is long enough for a scan of many files to come round."""
    for whole, seconds in (Workload(1, 256 * MB), 20 * scale), (Workload(50_000, 2000), 120 * scale):
        workload = whole.scaled(scale)
        with job(rig, 1, None) as (trainer, _, workers, ids):
            workload.save(trainer, 2)
            await_step(workers, 2)
            time.sleep(20 * scale)
            before = [cpu_seconds(process) for process in ids]
            time.sleep(seconds)
            for role, process, used in zip(["publisher", "follower"], ids, before, strict=True):
                pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
                figures = {
                    "peak_mib": peak_mib(process),
                    "resident_mib": pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
                    "core_percent": 100 * (cpu_seconds(process) - used) / seconds,
                }
                yield Row("idle", f"a {role}, after {workload.files:,} x {workload.file_bytes:,} B", TOOL, figures)


def growth(rig: Rig, scale: float) -> Iterator[Row]:
    for whole in Workload(1, 10_000 * MB), Workload(50_000, 2000):
        for workload in whole.scaled(scale / 10), whole.scaled(scale):
            source = workload.save(rig.folder())
            for direction, figures in round_trip(rig, ckpt_sync(rig), workload, source, None).items():
                yield Row("growth", f"{workload.files:,} x {workload.file_bytes:,} B, {direction}", TOOL, figures)
            shutil.rmtree(source)


def history(rig: Rig, scale: float) -> Iterator[Row]:
    """The trainer keeps one checkpoint. The sample spans all the sizes that a page of the catalog goes through."""
    link, sample, many = rig.links["loopback"], 64, round(1000 * scale)
    for kept, flags in (10, ["--keep=10"]), (many, [f"--keep={many}"]), (0, []), (many, []):
        trainer = rig.folder()
        with (
            rig.bucket() as bucket,
            rig.daemon(["publish", trainer, f"s3://{bucket}/run", "--grace=0s", *flags], "loopback") as process,
        ):
            rig.run([rig.binary, "wait", trainer, "--for=ready", "--timeout=1m"], None)
            save_each(rig, trainer, range(1, kept + 2))
            link.take()
            started, used = time.monotonic(), cpu_seconds(process)
            save_each(rig, trainer, range(kept + 2, kept + 2 + sample))
            seconds = {"wall_seconds": time.monotonic() - started, "cpu_seconds": cpu_seconds(process) - used}
            totals = {**seconds, **asdict(link.take())}
        case = f"one commit with {flags[0]}" if flags else f"one commit of those after {kept:,}, all kept"
        yield Row("history", case, TOOL, {name: total / sample for name, total in totals.items()})


def save_each(rig: Rig, trainer: Path, steps: range) -> None:
    for step in steps:
        SMALL.save(trainer, step)
        rig.run([rig.binary, "flush", trainer], None)
        for old in trainer.glob(f"ckpt-{step - 1}.*"):
            old.unlink()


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
    scenario.__name__: scenario for scenario in (commit, latency, round_trips, writes, idle, growth, history, reuse)
}
