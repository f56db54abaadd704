"""A family with small stages before it, which have no knobs of their own."""

from collections.abc import Sequence

from tcjit.codegen.families.tiled.family import default_kernels
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.schedule import Family, Knob, Schedule


class WrappedFamily:
    """It has the name, the knobs and the seeds of another, and lowers in its own way."""

    def __init__(self, family: Family) -> None:
        self.family, self.name, self.device = family, family.name, family.device

    @property
    def knobs(self) -> Sequence[Knob]:
        return self.family.knobs

    def seeds(self) -> Sequence[Schedule]:
        return self.family.seeds()

    def repair(self, schedule: Schedule) -> Schedule:
        return self.family.repair(schedule)


class PreparedFamily(WrappedFamily):
    def __init__(self, first: Sequence[Stage], family: Family) -> None:
        super().__init__(family)
        self.first = first

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        own = self.family.lower(schedule)
        return [*(kernel for stage in self.first for kernel in default_kernels(stage, self.device)), *own]


def unprepared(family: Family) -> Family:
    return unprepared(family.family) if isinstance(family, WrappedFamily) else family
