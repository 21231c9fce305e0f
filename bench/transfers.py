"""Each tool in turn copies a workload up and down. Every copy starts cold: a new bucket, folder and process."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from link import SHAPES
from results import Row
from rig import Rig
from tools import Tool, every_tool
from workloads import Workload

# A tool that takes this many times the best time, both ways, is not run again. If only down, it goes on with uploads.
OUT_OF_THE_RACE = 1.5


def round_trip(
    rig: Rig, tool: Tool, workload: Workload, source: Path, link: str | None, only_up: bool = False
) -> dict[str, dict[str, float]]:
    copy = rig.folder()
    figures = {}
    with rig.bucket() as bucket:
        for direction, command in ("up", tool.up(source, bucket)), ("down", tool.down(copy, bucket)):
            if only_up and direction == "down":
                break
            # So that no tool pays for what the one before left unwritten.
            os.sync()
            figures[direction] = asdict(rig.run(command, link))
            if direction == "down":
                # Only ckpt-sync returns with its files on the disk.
                started = time.monotonic()
                os.sync()
                figures[direction]["with_sync"] = figures[direction]["wall_seconds"] + time.monotonic() - started
            if link:
                traffic = rig.links[link].take()
                figures[direction] |= {"requests": traffic.requests, "writes": traffic.writes}
                if workload.is_small:
                    figures[direction]["steady_requests"] = traffic.steady_rate()
    if not only_up:
        workload.check(source, copy)
    shutil.rmtree(copy)
    shutil.rmtree(source / ".ckpt-sync", ignore_errors=True)
    return figures


def compare(rig: Rig, link: str, name: str, workload: Workload, tools: str, rounds: int) -> Iterator[Row]:
    source = workload.save(rig.folder())
    chosen = {name: tool for name, tool in every_tool(rig, workload).items() if re.search(tools, name)}
    if workload.has_fixed_name:
        # To the others, a name is a name.
        chosen = {name: tool for name, tool in chosen.items() if name == "ckpt-sync"}
    is_bare = link == "loopback"
    slow_readers: set[str] = set()
    # The time of small files varies far more.
    for turn in range(2 * rounds + 1 if workload.is_small else rounds):
        walls: dict[str, dict[str, float]] = {"up": {}, "down": {}}
        for tool_name, tool in chosen.items():
            figures = round_trip(rig, tool, workload, source, None if is_bare else link, tool_name in slow_readers)
            if is_bare and turn == 0:
                # Only a relay can count them, and its time is not the bare link's.
                for direction, counted in round_trip(rig, tool, workload, source, link).items():
                    figures[direction] |= {name: counted[name] for name in ("requests", "writes")}
            for direction, measured in figures.items():
                if not is_bare:
                    measured["link_percent"] = 100 * workload.size / measured["wall_seconds"] / SHAPES[link].total_rate
                walls[direction][tool_name] = measured["wall_seconds"]
                yield Row(link, f"{name}, {direction}", tool_name, measured)
        close = {n for way in walls.values() for n, wall in way.items() if wall < OUT_OF_THE_RACE * min(way.values())}
        too_slow = OUT_OF_THE_RACE * min(walls["down"].values())
        slow_readers |= {n for n, wall in walls["down"].items() if wall >= too_slow and n != "ckpt-sync"}
        chosen = {name: tool for name, tool in chosen.items() if name in {"ckpt-sync", *close}}
    shutil.rmtree(source)
