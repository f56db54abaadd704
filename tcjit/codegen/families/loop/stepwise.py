"""A family whose kernels are launched in each step of some loops."""

from collections.abc import Sequence
from dataclasses import replace

from tcjit.codegen.ir.statements import DeviceKernel, Repetition
from tcjit.codegen.schedule import Family, Knob, Schedule


class StepwiseFamily:
    def __init__(self, family: Family, repetitions: tuple[Repetition, ...]) -> None:
        self.family, self.repetitions, self.name, self.device = family, repetitions, family.name, family.device

    @property
    def knobs(self) -> Sequence[Knob]:
        return self.family.knobs

    def seeds(self) -> Sequence[Schedule]:
        return self.family.seeds()

    def repair(self, schedule: Schedule) -> Schedule:
        return self.family.repair(schedule)

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        return [replace(each, repetitions=self.repetitions) for each in self.family.lower(schedule)]
