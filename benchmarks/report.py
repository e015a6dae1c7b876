"""A table and plots from the benchmark's JSON."""

from __future__ import annotations

import json
import sys
from itertools import cycle, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]

_COLUMNS = {
    "ms": ("ms", ".3f"),
    "ratio": ("over ours", ".2f"),
    "quartiles": ("quartiles", ""),
    "gb_per_s": ("GB/s", ".0f"),
    "floor_share": ("of the floor", ".1%"),
    "link_share": ("of the link floor", ".1%"),
    "peak_gib": ("peak GiB", ".1f"),
    "host_ms": ("host ms", ".3f"),
    "replay_ms": ("replay ms", ".3f"),
    "launches": ("launches", "d"),
    "extra_mib": ("extra MiB", ".2f"),
}
_SWEEPS = ("Elements", "Tensors")


def table(results: dict[str, Any]) -> str:
    lines = [f"- {key}: {value}" for key, value in results["environment"].items()]
    by_section = sorted(results["rows"], key=itemgetter("section"))
    for section, members in groupby(by_section, itemgetter("section")):
        rows = list(members)
        keys = [key for key in _COLUMNS if any(key in row for row in rows)]
        header = ["case", "optimizer", *(_COLUMNS[key][0] for key in keys)]
        lines += ["", f"## {section}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
        for row in rows:
            cells = [format(row[key], _COLUMNS[key][1]) if key in row else "" for key in keys]
            if "missing" in row:
                cells[:1] = [f"missing: {row['missing']}"]
            lines.append(f"| {' | '.join([row['case'], row['optimizer'], *cells])} |")
    return "\n".join(lines) + "\n"


def _plot_floor(rows: list[Row], title: str) -> Figure:
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure(figsize=(9, 1.5 + 0.2 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(dict.fromkeys(row["optimizer"] for row in rows), cycle("osD^v<>P*X+")):
        own = [row for row in rows if row["optimizer"] == name]
        shares = [100 * row["floor_share"] for row in own]
        axes.scatter(
            shares, [cases.index(row["case"]) for row in own], marker=marker, label=name, s=24
        )
    axes.set_yticks(range(len(cases)), cases, fontsize=8)
    axes.set(xlabel="floor / time of a whole step, %", title=title, xlim=0, ylim=(len(cases), -1))
    axes.axvline(100, color="black", linewidth=0.8)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8)
    return figure


def _plot_sweeps(rows: list[Row], title: str) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    titles = ("one bfloat16 tensor", "float32 tensors of 1,024 elements")
    for axes, section, subtitle in zip(figure.subplots(1, 2), _SWEEPS, titles):
        for name in dict.fromkeys(row["optimizer"] for row in rows):
            own = [row for row in rows if (row["section"], row["optimizer"]) == (section, name)]
            axes.loglog(
                [row[section.lower()] for row in own], [row["ms"] for row in own], "o-", label=name
            )
        axes.set(xlabel=section.lower(), ylabel="ms per step", title=subtitle)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def write_report(json_file: Path) -> None:
    results = json.loads(json_file.read_text())
    json_file.with_suffix(".md").write_text(table(results))
    timed = [row for row in results["rows"] if "floor_share" in row]
    for name, plot, is_sweep in (("floor", _plot_floor, False), ("sweep", _plot_sweeps, True)):
        rows = [row for row in timed if (row["section"] in _SWEEPS) == is_sweep]
        if rows:
            plot(rows, results["environment"]["device"]).savefig(
                json_file.with_name(f"{json_file.stem}-{name}.png")
            )


if __name__ == "__main__":
    write_report(Path(sys.argv[1]))
