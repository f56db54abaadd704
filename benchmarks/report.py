"""Writes the marked tables of the docs, and their chart, from what the steps of all.sh left in .run.

A table whose figures are not all here stays as it is.
"""

import importlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
RUN = ROOT / "benchmarks/.run"
SIDES = ("eager", "compile", "default", "tuned")
SUITES = {"workloads": "#2a6fb0", "real_ops": "#d9822b", "field": "#3d9970"}


def stored(step: str) -> dict[str, Any]:
    return json.loads((RUN / f"{step}.json").read_text())


def log_of(step: str) -> str:
    return (RUN / f"{step}.log").read_text()


def rows_of(suite: str, step: str = "suites") -> dict[str, dict]:
    figures = stored(step)
    return {each.name: figures[each.name] for each in importlib.import_module(suite).WORKLOADS}


def speedup(row: dict, side: str) -> float:
    return min(row[peer]["us"] for peer in SIDES[:2] if "us" in row.get(peer, {})) / row[side]["us"]


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def time_of(row: dict, side: str) -> str:
    us = row.get(side, {}).get("us")
    return f"{us:.{int(us < 100)}f}" if us else "failed" if side in row else ""


def summary() -> str:
    def cells(rows: dict[str, dict], side: str) -> list[str]:
        ratios = {name: speedup(row, side) for name, row in rows.items()}
        worst = min(ratios, key=ratios.__getitem__)
        return [f"{geometric_mean(ratios.values()):.2f}x", f"{ratios[worst]:.2f}x, `{worst}`"]

    suites = {suite: rows_of(suite) for suite in SUITES}
    rows = [[f"`{x}`", str(len(own)), *cells(own, "default"), *cells(own, "tuned")] for x, own in suites.items()]
    return table(["suite", "programs", "default", "its worst", "tuned", "its worst"], rows)


def times(rows: dict[str, dict], has_memory: bool = False) -> str:
    """The speed-up and the memory are those of tcjit's last side."""
    sides = [side for side in SIDES if any(side in row for row in rows.values())]
    memories = {"eager's MiB": "eager", "tcjit's MiB": sides[-1]} if has_memory else {}

    def cells(row: dict) -> list[str]:
        memory = (str(row[side]["allocated_bytes"] >> 20) for side in memories.values())
        return [*(time_of(row, side) for side in sides), f"{speedup(row, sides[-1]):.2f}x", *memory]

    return table(["workload", *sides, "speed-up", *memories], [[f"`{x}`", *cells(row)] for x, row in rows.items()])


def suite_times(suite: str, step: str) -> str:
    return times(rows_of(suite, step))


def scaling() -> str:
    usual, off_by_one, tenfold = map(stored, ("suites", "off_by_one", "tenfold"))
    columns = (off_by_one, "us"), (tenfold, "us"), (tenfold, "allocated_bytes")
    rows = [
        [f"`{x}`", *(f"{other[x]['default'][key] / usual[x]['default'][key]:.2f}" for other, key in columns)]
        for x in tenfold
    ]
    return table(["workload", "off by one, time", "tenfold, time", "tenfold, memory"], rows)


def printed(step: str) -> str:
    """The table in a step's log."""
    header, *rows = ([cell.strip() for cell in x.split("|")] for x in re.findall(r"(?m)^\|(.*)\|$", log_of(step)))
    return table(header, rows)


def llama() -> str:
    rows = re.findall(r"(?m)^(\w+) +loss \S+ to (\S+), (\S+) ms a step, (\S+) MiB", log_of("llama"))
    return table(["side", "last loss", "ms a step", "peak MiB"], rows)


def cpu() -> str:
    figures = stored("cpu")
    rows = [
        [f"`{name}`", *(f"{row[side]:.0f}" for side in SIDES), f"{row['eager'] / row['tuned']:.2f}x"]
        for name, row in figures.items()
    ]
    means = (geometric_mean(row["eager"] / row[side] for row in figures.values()) for side in SIDES[1:])
    rows.append(["geometric mean, over eager", "", *(f"{mean:.2f}x" for mean in means), ""])
    blas = figures["sgemm"]
    ratios = (f"{blas['numpy'] / blas[side]:.2f}x" for side in SIDES)
    rows.append([f"`sgemm`, over NumPy's {blas['numpy']:.0f}", *ratios, ""])
    return table(["workload", *SIDES, "tuned, over eager"], rows)


def latency() -> str:
    return table(["what", "measured"], [[name, f"{value:.3g}"] for name, value in stored("latency").items()])


def chart() -> None:
    bars = sorted((speedup(row, "tuned"), name, SUITES[x]) for x in SUITES for name, row in rows_of(x).items())
    ratios, names, colours = zip(*bars, strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tcjit", "font.size": 8})
    _, axes = plt.subplots(figsize=(7.5, 9.5), layout="constrained")
    from_one = axes.barh(names, [each - 1 for each in ratios], left=1, color=colours)  # so that a loss points left
    axes.bar_label(from_one, [f"{each:.2f}x" for each in ratios], padding=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    gpu = (RUN / "gpu").read_text().strip()
    axes.set_xlabel(f"Speed-up over the faster of PyTorch eager and torch.compile\n{gpu}, tuned")
    axes.legend([plt.Rectangle((0, 0), 1, 1, color=colour) for colour in SUITES.values()], SUITES, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08, y=0.01)
    plt.savefig(ROOT / "docs/speedups.svg", metadata={"Date": None}, facecolor="white")


TABLES: dict[str, Callable[[], str]] = {
    **{each.__name__: each for each in (summary, scaling, cpu, latency, llama)},
    **{suite: partial(suite_times, suite, "suites") for suite in SUITES},
    **{suite: partial(suite_times, suite, "forms") for suite in ("irregular", "recurrent", "composed")},
    **{suite: partial(suite_times, suite, "shapes") for suite in ("shapes", "tensor_cores")},
    **{step: partial(printed, step) for step in ("operators", "accuracy", "recomputing", "compiling")},
    "convolutions": lambda: times(stored("convolutions")),
    "training": lambda: times(stored("training"), has_memory=True),
    "transformer": lambda: times(rows_of("transformer", "transformer"), has_memory=True),
}


def rewritten(found: re.Match[str]) -> str:
    try:
        return f"<!-- {found[1]} -->\n{TABLES[found[1]]()}\n"
    except (FileNotFoundError, KeyError) as missing:
        print(f"{found[1]} stays as it is: no {missing}")
        return found[0]


def main() -> None:
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        page.write_text(re.sub(r"<!-- (\w+) -->\n(\|.*\n)*", rewritten, page.read_text()))
    with suppress(FileNotFoundError, KeyError):
        chart()


if __name__ == "__main__":
    main()
