"""A tiled schedule in the making."""

from collections.abc import Sequence
from math import prod

from tcjit.codegen.families.tiled.tiling import LEVELS
from tcjit.codegen.ir.expr import Load, Var
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.schedule import Path, Schedule, Setting
from tcjit.support.integers import ceil_div, next_power_of_two, round_up


class Draft:
    def __init__(self, stage: Stage, lanes: Var | None = None) -> None:
        self.stage = stage
        self.names = {axis: name for name, axis in stage.axes.items()}
        self.settings: dict[Path, Setting] = {("lanes",): self.names[lanes]} if lanes else {}

    def factor(self, level: str, axis: Var) -> int:
        return int(self.settings.get((level, self.names[axis]), 1))

    def span(self, axis: Var) -> int:
        return min(prod(self.factor(level, axis) for level in LEVELS), axis.extent)

    def left(self, axis: Var) -> int:
        """How many tiles the axis still has."""
        return ceil_div(axis.extent, self.span(axis))

    def fill(self, level: str, axes: Sequence[Var], amount: int, whole_warps: bool = False) -> int:
        """Spreads a factor of at most `amount` over the axes, earlier ones first. Returns what is left of it."""
        for axis in axes:
            left, amount = self.left(axis), max(amount, 1)
            factor = min(next_power_of_two(left), amount) if whole_warps else fit(left, amount)
            self.settings[level, self.names[axis]] = self.factor(level, axis) * factor
            amount //= factor
        return amount

    def share(self, load: Load, contiguous: Var) -> None:
        self.settings["shared", self.stage.name_of(load)] = self.names[contiguous]

    def reuse(self, load: Load) -> None:
        self.settings[("reuse",)] = self.stage.name_of(load)

    def copy(self) -> "Draft":
        other = Draft(self.stage)
        other.settings = dict(self.settings)
        return other

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.settings)


def fit(extent: int, most: int) -> int:
    """A factor of at most `most` that wastes little of the last tile."""
    if extent <= most:
        return extent

    def merit(factor: int) -> float:
        used = extent / round_up(extent, factor)
        return float(used * (factor / most) ** 0.25 + 0.06 * (factor & (factor - 1) == 0))

    return max(range(most, most // 3, -1), key=merit)
