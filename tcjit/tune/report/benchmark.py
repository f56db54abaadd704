"""What a benchmark found, as data and as text."""

from dataclasses import dataclass

from tcjit.tune.measure.peaks import Peaks
from tcjit.tune.report.progress import format_rate, format_time


@dataclass(frozen=True)
class LaunchTime:
    """One launch, or all those of a loop."""

    name: str
    time_us: float
    share: float


@dataclass(frozen=True, repr=False)
class Benchmark:
    """`time_us` is for the launches alone. `call_us` and `against_us` are for whole calls from Python."""

    name: str
    inputs: tuple[str, ...]
    device: str
    time_us: float
    launches: tuple[LaunchTime, ...]
    workspace_bytes: int
    gb_s: float | None  # None where the work cannot be counted
    gflop_s: float | None
    peaks: Peaks
    call_us: float | None = None
    against_us: float | None = None

    @property
    def speedup(self) -> float | None:
        return self.against_us / self.call_us if self.against_us and self.call_us else None

    def __repr__(self) -> str:
        rows = [("time", format_time(self.time_us))]
        rows += [("", f"{each.share:4.0%}  {format_time(each.time_us):>9}  {each.name}") for each in self.launches]
        rows += self._rates() if self.launches else []
        if self.call_us and self.against_us:
            rows += [
                ("whole call", format_time(self.call_us)),
                ("against", f"{format_time(self.against_us)}, and its results agree"),
                ("speed-up", f"{self.speedup:.2f}x"),
            ]
        title = f"{self.name}({', '.join(self.inputs)}) on {self.device}"
        return "\n".join([title, *(f"  {label:<12}{text}" for label, text in rows)])

    def _rates(self) -> list[tuple[str, str]]:
        if self.gb_s is None or self.gflop_s is None:
            return [("rates", "not known, since the ranges are ragged")]
        peaks = self.peaks
        copy, product = (
            ("a large copy reaches", "NumPy's matmul reaches") if peaks.are_measured else ["the peak is"] * 2
        )
        bandwidth = f"{format_rate(self.gb_s, 'B/s')}; {copy} {format_rate(peaks.gb_s, 'B/s')}"
        arithmetic = format_rate(self.gflop_s, "FLOP/s")
        if peaks.gflop_s:
            arithmetic += f"; {product} {format_rate(peaks.gflop_s, 'FLOP/s')} in {peaks.dtype}"
        if peaks.tensor_core_gflop_s:
            arithmetic += f", and {format_rate(peaks.tensor_core_gflop_s, 'FLOP/s')} in 16 bits on the tensor cores"
        return [("bandwidth", bandwidth), *([("arithmetic", arithmetic)] if self.gflop_s else [])]
