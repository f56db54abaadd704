"""Writes the tables in docs/performance.md, and its chart, from the JSON files that are here; see all.sh."""

import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"


def stored(name: str) -> dict[str, Any]:
    path = HERE / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


RESULTS = stored("results")

# Calculated for an H100: the largest of bytes at 3.0 TB/s, float32 instructions at 33.4 T/s, and 2 us for a launch.
FLOORS_US = dict(
    tmm_small=2, tmm_medium=4, tmm_large=257, tbmm=3, gconv_14=10, gconv_56=33, two_lookups=2, mlp1=2, mlp3=2,
    kronecker=13, moments=50, group_norm=101, gated_conv=2, softmax=89, rms_norm=89, permute=157, column_sum=87,
    jacobi=179, gather_planes=39, min_plus=64, nearest_l1=64, depthwise=57, sgemm=2057,
)  # fmt: skip
COLOURS = {"paper": "#2a6fb0", "memory": "#6b7a88", "custom": "#d9822b", "dense": "#3d9970"}


def figure(name: str, side: str, sizes: str = "usual", key: str = "us") -> float | None:
    return RESULTS[name].get(sizes, {}).get(side, {}).get(key)


def speedup(name: str, side: str) -> float:
    return min(filter(None, (figure(name, peer) for peer in ("eager", "compile")))) / figure(name, side)


TUNED = [name for name in FLOORS_US if name in RESULTS]


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def groups() -> str:
    members = {group: [name for name in TUNED if RESULTS[name]["group"] == group] for group in COLOURS}
    members |= {"all": TUNED}
    rows = [
        [f"{group} ({len(names)})" if len(names) > 1 else f"`{names[0]}`"]
        + [f"{geometric_mean(speedup(name, side) for name in names):.2f}x" for side in ("default", "tuned")]
        for group, names in members.items()
    ]
    return table(["group", "default", "tuned"], rows)


def workloads() -> str:
    rows = []
    for name, floor_us in FLOORS_US.items():
        times = [figure(name, side) for side in ("eager", "compile", "default", "tuned")]
        ratios = [f"{speedup(name, 'tuned'):.2f}x", f"{floor_us / figure(name, 'tuned'):.0%}"]
        rows.append([f"`{name}`", RESULTS[name]["group"], *(f"{us:.1f}" if us else "" for us in times), *ratios])
    return table(["workload", "group", "eager", "compile", "default", "tuned", "speed-up", "of floor"], rows)


def scaling() -> str:
    def ratio(name: str, side: str, sizes: str, key: str = "us") -> str:
        other = figure(name, side, sizes, key)
        return f"{other / figure(name, side, key=key):.2f}" if other else ""

    rows = [
        [f"`{name}`", *(ratio(name, side, "off_by_one") for side in ("default", "tuned"))]
        + [ratio(name, "default", "tenfold", key) for key in ("us", "allocated_bytes")]
        for name in TUNED
    ]
    return table(["workload", "off by one, default", "off by one, tuned", "tenfold, time", "tenfold, memory"], rows)


def shapes() -> str:
    rows = []
    for name, entry in stored("shapes").items():
        eager, default = (entry["usual"][side]["us"] for side in ("eager", "default"))
        rows.append([f"`{name}`", f"{eager:.1f}", f"{default:.1f}", f"{eager / default:.2f}x"])
    return table(["workload", "eager", "default", "speed-up"], rows)


def tensor_cores() -> str:
    rows = []
    for name, entry in stored("tensor_cores").items():
        times = [entry["usual"].get(side, {}).get("us") for side in ("eager", "compile", "default", "tuned")]
        ratio = min(filter(None, times[:2])) / (times[3] or times[2])
        rows.append([f"`{name}`", *(f"{us:.1f}" if us else "" for us in times), f"{ratio:.2f}x"])
    return table(["workload", "eager", "compile", "default", "tuned", "speed-up"], rows)


def cpu() -> str:
    sides, figures = ("eager", "compile", "default", "tuned"), stored("cpu")
    rows = [
        [f"`{name}`", *(f"{row[side]:.0f}" for side in sides), f"{row['eager'] / row['tuned']:.2f}x"]
        for name, row in figures.items()
    ]
    means = (geometric_mean(row["eager"] / row[side] for row in figures.values()) for side in sides[1:])
    rows.append(["geometric mean, over eager", "", *(f"{mean:.2f}x" for mean in means), ""])
    blas = figures["sgemm"]
    ratios = (f"{blas['numpy'] / blas[side]:.2f}x" for side in sides)
    rows.append([f"`sgemm`, over NumPy's {blas['numpy']:.0f}", *ratios, ""])
    return table(["workload", *sides, "tuned, over eager"], rows)


def latency() -> str:
    figures = stored("latency")
    return table(["what", "measured"], [[name, f"{value:.3g}"] for name, value in figures.items()])


def chart() -> None:
    names = sorted(TUNED, key=lambda name: speedup(name, "tuned"))
    ratios, colours = [speedup(name, "tuned") for name in names], [COLOURS[RESULTS[name]["group"]] for name in names]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tcjit"})
    _, axes = plt.subplots(figsize=(7.5, 5.6), layout="constrained")
    axes.bar_label(axes.barh(names, ratios, color=colours), fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xlabel(f"Speed-up over the faster of PyTorch eager and torch.compile\n{RESULTS[names[0]]['gpu']}, tuned")
    axes.legend([plt.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()], COLOURS, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08, y=0.01)
    plt.savefig(DOCS / "speedups.svg", metadata={"Date": None}, facecolor="white")


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    of_results = [groups, workloads, scaling] if RESULTS else []
    for make in (*of_results, *(each for each in (shapes, tensor_cores, cpu, latency) if stored(each.__name__))):
        marker = f"<!-- {make.__name__} -->\n"
        page = re.sub(re.escape(marker) + r"(\|.*\n)*", f"{marker}{make()}\n", page)
    (DOCS / "performance.md").write_text(page)
    if RESULTS:
        chart()


if __name__ == "__main__":
    main()
