"""Measurements, their medians, and the table and plot of those."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median


@dataclass(frozen=True)
class Row:
    section: str
    case: str
    tool: str
    figures: dict[str, float]


def medians(rows: Iterable[Row]) -> list[Row]:
    samples: dict[tuple[str, str], dict[str, dict[str, list[float]]]] = defaultdict(dict)
    for row in rows:
        for name, value in row.figures.items():
            samples[row.section, row.case].setdefault(row.tool, defaultdict(list))[name].append(value)
    return [
        Row(*case, tool, {**{n: median(v) for n, v in figures.items()}, "runs": max(map(len, figures.values()))})
        for case, tools in samples.items()
        for tool, figures in tools.items()
    ]


def tables(rows: list[Row]) -> str:
    lines = []
    for section in dict.fromkeys(row.section for row in rows):
        own = [row for row in rows if row.section == section]
        names = list(dict.fromkeys(name for row in own for name in row.figures))
        lines += [f"\n## {section}\n", f"| case | tool | {' | '.join(names)} |", "|---" * (len(names) + 2) + "|"]
        for row in own:
            cells = [number(row.figures[name]) if name in row.figures else "" for name in names]
            lines.append(f"| {row.case} | {row.tool} | {' | '.join(cells)} |")
    return "\n".join(lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def plot(rows: list[Row], path: Path) -> None:
    """The share of the `s3` link that each tool reaches."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.section == "s3" and "fixed name" not in row.case]
    cases = list(dict.fromkeys(row.case for row in rows))
    figure = Figure(figsize=(9, 1.1 * len(cases)), layout="constrained")
    for axes, case in zip(figure.subplots(len(cases) // 2, 2, squeeze=False).flat, cases, strict=True):
        own = [row for row in rows if row.case == case][::-1]
        colours = ["#0b62a4" if row.tool == "ckpt-sync" else "#b4b9be" for row in own]
        bars = axes.barh([row.tool for row in own], [row.figures["link_percent"] for row in own], color=colours)
        axes.bar_label(bars, [f"{row.figures['wall_seconds']:.1f} s" for row in own], padding=3)
        axes.margins(x=0.18)
        axes.set_title(case)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("percent of the link")
    figure.savefig(path)
