"""Showing how a search is going, on standard error: one live line in a terminal, and plain lines in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_LOG_INTERVAL_S = 5


def format_time(time_us: float) -> str:
    if not math.isfinite(time_us):
        return "-"
    return f"{time_us:.1f} us" if time_us < 1e4 else f"{time_us / 1e3:.1f} ms"


@dataclass(frozen=True)
class Status:
    generation: int
    default_us: float
    best_us: float
    left_s: float
    measured: dict[str, int]  # by device
    failures: dict[str, int]  # by cause

    def __str__(self) -> str:
        parts = [
            f"generation {self.generation}",
            f"best {format_time(self.best_us)} (default {format_time(self.default_us)})",
            *(f"{count} on {device}" for device, count in sorted(self.measured.items())),
            *(f"{count} {cause}" for cause, count in self.failures.items()),
        ]
        return ", ".join(parts + [f"{self.left_s:.0f} s left"] * math.isfinite(self.left_s))


@contextmanager
def progress_display(title: str, enabled: bool) -> Iterator[Callable[[Status], None]]:
    if not enabled:
        yield lambda status: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(f"{title}: starting workers")) as line:
            yield lambda status: line.update(Text(f"{title}: {status}"))
    else:
        print(f"tuning {title}", file=sys.stderr, flush=True)
        due = time.monotonic() + _LOG_INTERVAL_S

        def log(status: Status) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_INTERVAL_S
                print(f"  {status}", file=sys.stderr, flush=True)

        yield log
