"""A family whose kernels are launched in each step of some loops."""

from dataclasses import replace

from tcjit.codegen.families.prepared import WrappedFamily
from tcjit.codegen.ir.statements import DeviceKernel, Repetition
from tcjit.codegen.schedule import Family, Schedule


class StepwiseFamily(WrappedFamily):
    def __init__(self, family: Family, repetitions: tuple[Repetition, ...]) -> None:
        super().__init__(family)
        self.repetitions = repetitions

    def lower(self, schedule: Schedule) -> list[DeviceKernel]:
        return [replace(each, repetitions=self.repetitions) for each in self.family.lower(schedule)]
