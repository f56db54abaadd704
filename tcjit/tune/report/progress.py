"""Showing how tuning is going, on standard error: a live table in a terminal, and plain lines in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tcjit.tune.task import Best

if TYPE_CHECKING:
    from rich.table import Table

_LOG_INTERVAL_S = 5
_BAR_WIDTH = 30


def format_time(time_us: float) -> str:
    if not math.isfinite(time_us):
        return "-"
    return f"{time_us:.2f} us" if time_us < 10 else f"{time_us:.1f} us" if time_us < 1e4 else f"{time_us / 1e3:.1f} ms"


def format_rate(billions_s: float, unit: str) -> str:
    prefix, scale = ("T", 1e3) if billions_s >= 1e3 else ("G", 1) if billions_s >= 1 else ("M", 1e-3)
    return f"{billions_s / scale:.4g} {prefix}{unit}"


def format_counts(counts: Mapping[str, int], joint: str = " ") -> str:
    return ", ".join(f"{count}{joint}{name}" for name, count in counts.items())


@dataclass(frozen=True)
class Status:
    """The state of the search on one device model."""

    device: str
    generation: int  # how many are complete
    generations: int | None
    best: Best | None
    elapsed_s: float
    left_s: float
    resumed: int
    measured: Mapping[str, int]  # by device
    failures: Mapping[str, int]  # by cause
    preparing: str = ""  # what is being done before anything can be measured

    @property
    def fields(self) -> dict[str, str]:
        time_left = {"time left": f"{self.left_s:.0f} s" if math.isfinite(self.left_s) else "-"}
        if self.preparing:
            return {"now": self.preparing} | time_left
        best = "-"
        if self.best and self.best.best_us:
            gain = self.best.default_us / self.best.best_us
            best = f"{format_time(self.best.best_us)} ({gain:.2f}x, default {format_time(self.best.default_us)})"
        return {
            "generation": f"{self.generation} of {self.generations}" if self.generations else str(self.generation),
            "best": best,
            "candidates": format_counts(self.measured, " on ") + (f", {self.resumed} resumed" if self.resumed else ""),
            "failures": format_counts(self.failures) or "none",
        } | time_left

    def __str__(self) -> str:
        return f"{self.device}: " + "; ".join(f"{name} {text}" for name, text in self.fields.items())


@contextmanager
def progress_display(name: str, models: Sequence[str], enabled: bool) -> Iterator[Callable[[Sequence[Status]], None]]:
    if not enabled:
        yield lambda statuses: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.live import Live

        with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:
            yield lambda statuses: live.update(_table(name, statuses), refresh=True)
    else:
        print(f"tuning {name} on {' and '.join(models)}", file=sys.stderr, flush=True)
        due = time.monotonic() + _LOG_INTERVAL_S

        def log(statuses: Sequence[Status]) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_INTERVAL_S
                print(*(f"  {status}" for status in statuses), sep="\n", file=sys.stderr, flush=True)

        yield log


def _table(name: str, statuses: Sequence[Status]) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for status in statuses:
        table.add_row(Text("tuning", "bold"), Text(f"{name} on {status.device}", "bold"))
        for field, text in status.fields.items():
            style = "green" if field == "best" else "yellow" if field == "failures" and status.failures else ""
            table.add_row(Text(f"  {field}", "dim"), Text(text, style))
        total_s = status.elapsed_s + status.left_s
        table.add_row("", ProgressBar(total_s if math.isfinite(total_s) else None, status.elapsed_s, _BAR_WIDTH))
    return table
