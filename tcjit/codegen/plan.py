"""The launches that compute a program, and the choices that they leave open."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from tcjit.codegen.cost import estimate_us
from tcjit.codegen.definitions import define, earlier_contents
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import WIDEST_ACCESS_BYTES, Buffer, Space
from tcjit.codegen.fused import FusedFamily
from tcjit.codegen.fusion import Run, form_groups, form_runs
from tcjit.codegen.inlining import inline
from tcjit.codegen.integers import round_up
from tcjit.codegen.loops import STATUS, Kernel
from tcjit.codegen.phases import RowView
from tcjit.codegen.ranking import check_knobs, default_schedule
from tcjit.codegen.schedule import Family, Schedule
from tcjit.codegen.stage import Place, contiguous_strides, stored_type, whole_stage
from tcjit.codegen.tiled.family import TiledFamily
from tcjit.errors import ScheduleError
from tcjit.lang.binding import Bound, Shape
from tcjit.lang.dtypes import DType
from tcjit.messages import suggest

Choice = dict[str, Schedule]  # for each family in use, by its name

_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Layout:
    strides: tuple[int, ...]  # in elements
    alignment_bytes: int = WIDEST_ACCESS_BYTES


@dataclass(frozen=True)
class Variant:
    """What selects the code, beside the sizes. A tensor with no layout is contiguous and aligned."""

    layouts: Mapping[str, Layout] = field(default_factory=dict)
    scalars: frozenset[str] = frozenset()  # inputs that are passed by value
    continued: frozenset[str] = frozenset()  # results that start from the caller's data

    @property
    def key(self) -> tuple[object, ...]:
        return tuple(self.layouts.items()), tuple(sorted(self.scalars)), tuple(sorted(self.continued))


@dataclass(frozen=True)
class Part:
    """A stretch of the program: one launch of `fused`, or else a launch of each of `separate`."""

    separate: tuple[Family, ...]
    fused: FusedFamily | None

    @property
    def families(self) -> tuple[Family, ...]:
        return (*self.separate, self.fused) if self.fused else self.separate

    def in_use(self, choice: Mapping[str, Schedule]) -> Sequence[Family]:
        return [self.fused] if self.fused and self.fused.name in choice else self.separate


class Plan:
    def __init__(self, bound: Bound, variant: Variant, device: DeviceModel) -> None:
        self.bound, self.variant, self.device = bound, variant, device
        program = bound.program
        definitions, self.faults = define(bound, variant.scalars, variant.continued)
        groups = form_groups(inline(definitions, sum(map(bound.nbytes, program.inputs + program.results))))
        self.places = {name: self._place(name, bound.dtype(name), bound.shape(name)) for name in program.inputs}
        for name in variant.continued:
            self.places[earlier_contents(name)] = self._place(
                earlier_contents(name), bound.dtype(name), bound.shape(name)
            )
        self.external = {*self.places, *program.results, STATUS.name}
        for output in (output for group in groups for output in group.outputs):
            self.places[output.tensor] = self._place(output.tensor, output.value.dtype, output.shape)
        self._runs = form_runs(groups)

    def _place(self, name: str, dtype: DType, shape: Shape) -> Place:
        layout = self.variant.layouts.get(name) or Layout(contiguous_strides(shape))
        alignment = layout.alignment_bytes if self.device.is_gpu else dtype.itemsize
        return Place(Buffer(name, stored_type(dtype), Space.GLOBAL, prod(shape), alignment), layout.strides)

    @cached_property
    def parts(self) -> list[Part]:
        return [self._part(run) for run in self._runs]

    @cached_property
    def families(self) -> dict[str, Family]:
        return {family.name: family for part in self.parts for family in part.families}

    def _part(self, run: Run) -> Part:
        texts = [statement.span.text for statement in self.bound.program.statements]
        separate = tuple(TiledFamily(whole_stage(group, texts, self.places), self.device) for group in run.groups)
        if len(separate) == 1:
            return Part(separate, None)
        outside = {
            read.tensor for other in self._runs if other is not run for group in other.groups for read in group.reads
        }
        view = RowView(run, self.places, frozenset(outside | set(self.bound.program.results)), texts)
        return Part(separate, FusedFamily(view, self.device))

    def read_pins(self, pins: Schedule) -> tuple[dict[str, Schedule], bool | None]:
        """The knobs that the user fixed in each family, and whether to fuse if that was fixed too."""
        fuse = pins.get(("fuse",))
        if not isinstance(fuse, bool | None):
            raise ScheduleError(f"'fuse' must be true or false, not {fuse!r}")
        by_family: dict[str, Schedule] = {}
        for path, value in pins.items():
            if path == ("fuse",):
                continue
            name, knob = path[0], path[1:]
            if len(self.families) == 1 and (name not in self.families or path in self._only_knobs()):
                name, knob = next(iter(self.families)), path
            if name not in self.families:
                hint = suggest(name, self.families) or f"put knobs under one of {', '.join(self.families)}"
                raise ScheduleError(f"the schedule names '{name}', which is not one of this program's kernels; {hint}")
            by_family[name] = by_family.get(name, Schedule()) | {knob: value}
        for name, settings in by_family.items():
            check_knobs(self.families[name], settings)
        return by_family, fuse

    def _only_knobs(self) -> list[tuple[str, ...]]:
        return [knob.path for family in self.families.values() for knob in family.knobs]

    def alternatives(self, part: Part, pins: Schedule) -> list[Sequence[Family]]:
        """The ways to compute a part that the pins allow."""
        by_family, fuse = self.read_pins(pins)
        if part.fused and (part.fused.name in by_family if fuse is None else fuse):
            return [[part.fused]]
        if not part.fused or fuse is False or any(family.name in by_family for family in part.separate):
            return [part.separate]
        return [part.separate, [part.fused]]

    def choose(self, pins: Schedule, winners: Mapping[str, Schedule] | None = None) -> Choice:
        """The winners, wherever they fit this variant and the pins, and otherwise the model's favourite."""
        by_family, choice = self.read_pins(pins)[0], Choice()
        for part in self.parts:
            alternatives = self.alternatives(part, pins)
            reused = (self._reuse(families, winners or {}, by_family) for families in alternatives)
            choice.update(next((each for each in reused if each), {}) or self._default(alternatives, by_family))
        return choice

    def _reuse(
        self, families: Sequence[Family], winners: Mapping[str, Schedule], pins: Mapping[str, Schedule]
    ) -> Choice | None:
        choice = Choice()
        for family in families:
            winner, knobs = winners.get(family.name), {knob.path: knob for knob in family.knobs}
            # Other strides can merge other axes, and then the winner's tiles mean nothing here.
            if winner is None or any(knob.factor_of and path not in winner for path, knob in knobs.items()):
                return None
            valid = {path: value for path, value in winner.items() if path in knobs and knobs[path].accepts(value)}
            choice[family.name] = family.repair(Schedule(valid) | pins.get(family.name, {}))
            try:
                family.lower(choice[family.name])
            except ScheduleError:
                return None
        return choice

    def _default(self, alternatives: Sequence[Sequence[Family]], pins: Mapping[str, Schedule]) -> Choice:
        choices = []
        for families in alternatives:
            try:
                choices.append(
                    {each.name: default_schedule(each, pins.get(each.name, Schedule())) for each in families}
                )
            except ScheduleError:
                if families is alternatives[0]:
                    raise
        return min(choices, key=self._preference) if len(choices) > 1 else choices[0]

    def _preference(self, choice: Choice) -> float:
        kernels = [kernel for name, schedule in choice.items() for kernel in self.families[name].lower(schedule)]
        if self.device.is_gpu:
            return estimate_us(kernels, self.device)
        starves = len(choice) == 1 and kernels[0].block.extent < self.device.processors and kernels[0].operations > 1e5
        return float("inf") if starves else len(kernels)

    def lower(self, choice: Mapping[str, Schedule]) -> list[Kernel]:
        families = (family for part in self.parts for family in part.in_use(choice))
        return [kernel for family in families for kernel in family.lower(choice[family.name])]

    def temporaries(self, kernel: Kernel) -> Iterable[Buffer]:
        return (each for each in kernel.parameters if isinstance(each, Buffer) and each.name not in self.external)

    def workspace(self, kernels: Sequence[Kernel]) -> tuple[dict[str, int], int]:
        """The byte offset of each temporary in one allocation, and its size. Dead temporaries are overwritten."""
        used = [list(self.temporaries(kernel)) for kernel in kernels]
        last_use = {buffer.name: at for at, buffers in enumerate(used) for buffer in buffers}
        extents: dict[str, range] = {}
        for at, buffers in enumerate(used):
            for buffer in (buffer for buffer in buffers if buffer.name not in extents):
                start = 0
                for taken in sorted((r for name, r in extents.items() if last_use[name] >= at), key=lambda r: r.start):
                    if start + buffer.nbytes <= taken.start:
                        break
                    start = max(start, round_up(taken.stop, _WORKSPACE_ALIGNMENT))
                extents[buffer.name] = range(start, start + buffer.nbytes)
        return {name: r.start for name, r in extents.items()}, max((r.stop for r in extents.values()), default=0)
