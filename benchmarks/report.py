"""Writes the marked tables of the docs, and their chart, from the JSON files that are here; see all.sh.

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

HERE = Path(__file__).parent
ROOT = HERE.parent
SIDES = ("eager", "compile", "default", "tuned")
SUITES = {"workloads": "#2a6fb0", "real_ops": "#d9822b", "field": "#3d9970"}


def stored(name: str) -> dict[str, Any]:
    return json.loads((HERE / f"{name}.json").read_text())


def rows_of(suite: str, variant: str = "usual", file: str = "results") -> dict[str, dict]:
    figures = stored(file)
    return {each.name: figures[each.name][variant] for each in importlib.import_module(suite).WORKLOADS}


def speedup(row: dict, side: str) -> float:
    return min(row[peer]["us"] for peer in SIDES[:2] if "us" in row.get(peer, {})) / row[side]["us"]


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def time_of(row: dict, side: str) -> str:
    us = row.get(side, {}).get("us")
    return f"{us:.{int(us < 100)}f}" if us else ""


def summary() -> str:
    def cells(rows: dict[str, dict], side: str) -> list[str]:
        ratios = {name: speedup(row, side) for name, row in rows.items()}
        worst = min(ratios, key=ratios.__getitem__)
        return [f"{geometric_mean(ratios.values()):.2f}x", f"{ratios[worst]:.2f}x, `{worst}`"]

    suites = {suite: rows_of(suite) for suite in SUITES}
    rows = [[f"`{x}`", str(len(own)), *cells(own, "default"), *cells(own, "tuned")] for x, own in suites.items()]
    return table(["suite", "programs", "default", "its worst", "tuned", "its worst"], rows)


def times(suite: str, variant: str = "usual") -> str:
    """The speed-up is that of the last side that was timed."""
    rows = rows_of(suite, variant)
    sides = [side for side in SIDES if any(side in row for row in rows.values())]

    def cells(row: dict) -> list[str]:
        last = "tuned" if "tuned" in row else "default"
        return [*(time_of(row, side) for side in sides), f"{speedup(row, last):.2f}x"]

    return table(["workload", *sides, "speed-up"], [[f"`{name}`", *cells(row)] for name, row in rows.items()])


def training(file: str) -> str:
    rows = {name: entry["usual"] for name, entry in stored(file).items()}
    sides = [side for side in SIDES if any(side in row for row in rows.values())]

    def cells(row: dict) -> list[str]:
        memory = (str(row[side]["allocated_bytes"] >> 20) for side in ("eager", sides[-1]))
        return [*(time_of(row, side) for side in sides), f"{speedup(row, sides[-1]):.2f}x", *memory]

    header = ["workload", *sides, "speed-up", "eager's MiB", "tcjit's MiB"]
    return table(header, [[f"`{name}`", *cells(row)] for name, row in rows.items()])


def scaling() -> str:
    def ratio(entry: dict, side: str, sizes: str, key: str = "us") -> str:
        return f"{entry[sizes][side][key] / entry['usual'][side][key]:.2f}"

    rows = [
        [f"`{name}`", *(ratio(entry, side, "off_by_one") for side in ("default", "tuned"))]
        + [ratio(entry, "default", "tenfold", key) for key in ("us", "allocated_bytes")]
        for name in rows_of("workloads")
        if (entry := stored("results")[name])["group"] in ("paper", "memory", "custom", "dense")
    ]
    return table(["workload", "off by one, default", "off by one, tuned", "tenfold, time", "tenfold, memory"], rows)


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
    axes.bar_label(axes.barh(names, ratios, color=colours), fmt="%.2fx", padding=3)
    axes.set_xscale("log")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    gpu = stored("results")[names[0]]["gpu"]
    has_compile = "compile" in stored("results")[names[0]]["usual"]
    peers = "the faster of PyTorch eager and torch.compile" if has_compile else "PyTorch eager"
    axes.set_xlabel(f"Speed-up over {peers}\n{gpu}, tuned")
    axes.legend([plt.Rectangle((0, 0), 1, 1, color=colour) for colour in SUITES.values()], SUITES, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08, y=0.01)
    plt.savefig(ROOT / "docs/speedups.svg", metadata={"Date": None}, facecolor="white")


TABLES: dict[str, Callable[[], str]] = {
    **{each.__name__: each for each in (summary, scaling, cpu, latency)},
    **{
        suite: partial(times, suite)
        for suite in (*SUITES, "irregular", "recurrent", "composed", "shapes", "tensor_cores")
    },
    "convolutions": partial(times, "corpus.convolutions", "usual.tf32"),
    **{file: partial(training, file) for file in ("training", "transformer")},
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
