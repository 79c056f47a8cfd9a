#!/usr/bin/env python3
"""Draws step times as SVG, from the JSON lines of psd-bench and torch_peer.py.

A line needs system, workload, regime and ms_per_step. One with "same_run": false is marked as
taken at another time, and one with overrides is left out. A later line replaces an earlier one.
"""

import argparse
import json
import math
import sys
from html import escape
from pathlib import Path
from typing import NamedTuple

WORKLOADS = ["multihot", "onehot", "narrow", "small"]
REGIMES = {
    "resident": "Every row on the device",
    "host": "10% of the rows on the device, the rest in host memory",
    "remote": "5% on the device, 25% in host memory, the rest on two servers",
}
MARGIN, NAMES, COLUMN, BAR, LINE = 16, 108, 190, 112, 22


class Result(NamedTuple):
    ms: float
    same_run: bool


Results = dict[str, dict[str, dict[str, Result]]]  # by regime, system and workload


def read_results(paths: list[Path]) -> Results:
    results: Results = {}
    for path in paths:
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            try:
                item = json.loads(line)
                result = Result(float(item["ms_per_step"]), item.get("same_run", True))
                if not 0 < result.ms < math.inf:
                    raise ValueError("the time is not positive")
                if item["regime"] not in REGIMES or item["workload"] not in WORKLOADS:
                    raise ValueError("unknown regime or workload")
                if not item.get("overrides"):
                    systems = results.setdefault(item["regime"], {})
                    systems.setdefault(str(item["system"]), {})[item["workload"]] = result
            except (KeyError, TypeError, ValueError) as error:
                sys.exit(f"{path}:{number}: not a result: {error!r}")
    return results


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw_regime(systems: dict[str, dict[str, Result]], top: int) -> list[str]:
    """A column for each workload and a line for each system. A bar's length is speed."""
    parts = []
    order = sorted(systems, key=lambda system: system != "psd")
    parts += [text(MARGIN, top + LINE * (row + 1), name) for row, name in enumerate(order)]
    for column, workload in enumerate(WORKLOADS):
        x = MARGIN + NAMES + column * COLUMN
        times = [found[workload].ms for found in systems.values() if workload in found]
        parts.append(text(x, top, workload, 'fill="#57606a"'))
        for row, name in enumerate(order, 1):
            if result := systems[name].get(workload):
                y, length = top + LINE * row, max(1, BAR * min(times) / result.ms)
                colour = "#0b66c3" if name == "psd" else "#9aa4ae"
                box = f'x="{x}" y="{y - 12}" width="{length:.1f}" height="15"'
                label = f"{result.ms:.3g}{'' if result.same_run else '*'}"
                parts += [f'<rect {box} fill="{colour}"/>', text(x + length + 5, y, label)]
    return parts


def draw(results: Results, title: str) -> str:
    bold = 'font-weight="bold"'
    parts = [text(MARGIN, 26, title, f'{bold} font-size="16"')]
    parts.append(text(MARGIN, 46, "Labels are milliseconds a step. A longer bar is faster."))
    y = 80
    for regime in filter(results.__contains__, REGIMES):
        parts.append(text(MARGIN, y, REGIMES[regime], bold))
        parts += draw_regime(results[regime], y + LINE)
        y += LINE * (len(results[regime]) + 3) - 8
    cells = [cell for systems in results.values() for s in systems.values() for cell in s.values()]
    if not all(cell.same_run for cell in cells):
        parts.append(text(MARGIN, y - 8, "* Not measured in the same run.", 'fill="#57606a"'))
    size = f'width="{MARGIN + NAMES + COLUMN * len(WORKLOADS)}" height="{y + 8}"'
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files of JSON lines")
    parser.add_argument("--title", default="Time of a training step")
    args = parser.parse_args()
    try:
        results = read_results(args.results)
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read the results: {error}")
    if not results:
        sys.exit("the files hold no result without overrides")
    print(draw(results, args.title))


if __name__ == "__main__":
    main()
