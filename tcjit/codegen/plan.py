"""The launches that compute a program, and the choices that they leave open."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod

from tcjit.codegen import algebra as al
from tcjit.codegen.cost import estimate_us
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.expr import INDEX, Buffer, Expr, Space, Var
from tcjit.codegen.fused import FusedFamily
from tcjit.codegen.fusion import Run, form_groups, form_runs
from tcjit.codegen.inlining import Policy, inline
from tcjit.codegen.integers import round_up
from tcjit.codegen.lengths import Lengths
from tcjit.codegen.loops import STATUS, Kernel
from tcjit.codegen.parts import Part, Way, rivals
from tcjit.codegen.phases import RowView
from tcjit.codegen.ranking import check_knobs, default_schedule
from tcjit.codegen.rounding import with_repeatable_rounding
from tcjit.codegen.schedule import Family, Path, Schedule, Setting
from tcjit.codegen.stage import Place, contiguous_strides, stored_type, whole_stage
from tcjit.codegen.tensor.shape import has_tensor_cores
from tcjit.codegen.tensor.ways import Context, with_tensor_cores
from tcjit.codegen.tiled.family import TiledFamily
from tcjit.codegen.tiled.recomputing import RecomputingFamily, cut
from tcjit.codegen.tiled.scatter import ScatterFamily
from tcjit.codegen.variant import Layout, Variant, stride_argument
from tcjit.codegen.writes import define
from tcjit.errors import ScheduleError
from tcjit.forking import cached_property
from tcjit.lang.binding import Bound, Shape
from tcjit.lang.dtypes import DType
from tcjit.messages import suggest

Choice = dict[str, Schedule]  # for each family in use, by its name

_WORKSPACE_ALIGNMENT = 256
_FARTHEST = 2**48  # elements, for a dynamic stride
_SWITCHES = ("fuse", "tensor_cores")


def _largest(shape: Sequence[Expr]) -> Shape:
    return tuple(length.hi for length in shape)


def _data_bytes(lengths: Lengths) -> int:
    bound = lengths.bound
    names = bound.program.inputs + bound.program.results
    return sum(prod(_largest(lengths.shape(name))) * bound.dtype(name).itemsize for name in names)


def _usual_policy(bound: Bound) -> Policy:
    """A gradient recomputes what is larger than all that its forward pass stores."""
    if not bound.forward:
        return Policy()
    lengths = Lengths(bound.forward)
    definitions, _ = define(lengths, frozenset(), frozenset(), copies_halos=False)
    stored = inline(definitions, _data_bytes(lengths), _usual_policy(bound.forward))
    return Policy(most_points=max((al.points(each.axes) for each in stored if each.tensor == each.written), default=0))


class Plan:
    def __init__(
        self, bound: Bound, variant: Variant, device: DeviceModel, tf32: bool = False, policy: Policy | None = None
    ) -> None:
        self.bound, self.variant, self.device, self.tf32 = bound, variant, device, tf32
        # A chain cannot take tf32 in its second product, so recomputing would give up the tensor cores.
        self.policy = policy or (Policy() if tf32 and has_tensor_cores(device) else _usual_policy(bound))
        self.general, self.launch_sizes = variant.in_bucket(bound)
        lengths, arrays = Lengths(bound), variant.arrays(bound)
        definitions, self.faults = define(lengths, variant.scalars, variant.continued, copies_halos=not device.is_gpu)
        self._shapes = {array: _largest(lengths.shape(tensor)) for array, tensor in arrays.items()}
        self.guards = lengths.guards
        self.places = {array: self._place(array, bound.dtype(tensor)) for array, tensor in arrays.items()}
        stored = inline(definitions, _data_bytes(lengths), self.policy)
        groups = with_repeatable_rounding(form_groups(stored, self.policy))
        self.external = {*self.places, STATUS.name}
        for output in (output for group in groups if not group.scatter for output in group.outputs):
            if output.tensor not in self.external:  # a temporary is laid out for the largest sizes of the bucket
                self._shapes[output.tensor] = _largest(output.shape)
                self.places[output.tensor] = self._place(output.tensor, output.value.dtype)
        self._runs = form_runs(groups)

    @property
    def key(self) -> tuple[object, ...]:
        """With the program and the device, it decides all the kernels that are on offer."""
        return self.bound.key, self.general.key, tuple(self.guards.items()), self.tf32, self.policy

    def fitted(self, pins: Schedule, winners: Collection[str]) -> "Plan":
        """This plan, unless the pins or the winners are for the kernels that another policy of inlining gives."""
        fits = self._has_kernels_for(pins, winners)
        if fits and (self.policy.most_points is None or all(name in self.families for name in winners)):
            return self
        for policy in [Policy()] if fits else [Policy(), Policy(is_eager=True)]:
            other = self if policy == self.policy else Plan(self.bound, self.variant, self.device, self.tf32, policy)
            if other._has_kernels_for(pins, winners):
                return other
        return self

    def _has_kernels_for(self, pins: Schedule, winners: Collection[str]) -> bool:
        try:
            self.read_pins(pins)
        except ScheduleError:
            return False
        return not winners or self.is_covered_by(winners)

    def is_covered_by(self, names: Collection[str]) -> bool:
        """Whether these families are enough to compute the program."""
        return all(each.name in names for part in self.parts for each in part.in_use(names))

    def _place(self, name: str, dtype: DType) -> Place:
        shape = self._shapes[name]
        layout = self.general.layouts.get(name) or Layout(contiguous_strides(shape))
        alignment = layout.alignment_bytes if self.device.is_gpu else dtype.itemsize
        scales = tuple(
            (dim, Var(INDEX, (), -_FARTHEST, _FARTHEST, 1, stride_argument(name, dim))) for dim in layout.scaled
        )
        return Place(
            Buffer(name, stored_type(dtype), Space.GLOBAL, prod(shape), alignment), layout.strides, scales=scales
        )

    @cached_property
    def parts(self) -> list[Part]:
        program = self.bound.program
        texts = [statement.span.text for statement in program.statements]
        context = Context(self.device, self.tf32, self.places, program.results, texts)
        return with_tensor_cores([self._part(run, texts) for run in self._runs], self._runs, context)

    @cached_property
    def families(self) -> dict[str, Family]:
        return {family.name: family for part in self.parts for family in part.families}

    def _part(self, run: Run, texts: Sequence[str]) -> Part:
        if scatter := run.groups[0].scatter:
            family = ScatterFamily(run.groups[0], texts, self.places, self._shapes[scatter.target], self.device)
            return Part((Way((family,)),))
        stages = [whole_stage(group, texts, self.places) for group in run.groups]
        ways = [Way(tuple(TiledFamily(stage, self.device) for stage in stages))]
        if len(stages) > 1:
            others = (group for other in self._runs if other is not run for group in other.groups)
            outside = {read.tensor for group in others for read in group.reads}
            view = RowView(run, self.places, frozenset(outside | set(self.bound.program.results)), texts)
            ways.append(Way((FusedFamily(view, self.device),), is_fused=True))
        if any(cuts := list(map(cut, stages))):
            pairs = zip(cuts, ways[0].families, strict=True)
            ways.insert(0, Way(tuple(RecomputingFamily(each, self.device) if each else plain for each, plain in pairs)))
        return Part(tuple(ways))

    def read_pins(self, pins: Schedule) -> tuple[dict[str, Schedule], dict[str, bool | None]]:
        """The knobs that the user fixed in each family, and the switches that choose among families."""
        switches: dict[str, bool | None] = dict.fromkeys(_SWITCHES)
        knobs: dict[Path, Setting] = {}
        for path, value in pins.items():
            if path[0] not in _SWITCHES or path[1:]:
                knobs[path] = value
            elif isinstance(value, bool):
                switches[path[0]] = value
            else:
                raise ScheduleError(f"'{path[0]}' must be true or false, not {value!r}")
        by_family: dict[str, Schedule] = {}
        for path, value in knobs.items():
            name, knob = self._owner(path)
            by_family[name] = by_family.get(name, Schedule()) | {knob: value}
        for name, settings in by_family.items():
            check_knobs(self.families[name], settings)
        return by_family, switches

    def _owner(self, path: Path) -> tuple[str, Path]:
        """The family that a pin is for, and its knob. A program of one kernel needs no name for it."""
        if len(self.parts) == 1 and all(len(way.families) == 1 for way in self.parts[0].ways):
            for depth in (None, 1):  # the knob itself, or else one that makes for a useful error
                for family in reversed(self.families.values()):
                    has_knob = any(knob.path[:depth] == path[:depth] for knob in family.knobs)
                    if has_knob and (depth is None or path[0] not in self.families):
                        return family.name, path
            if path[0] not in self.families:
                return next(iter(self.families)), path
        if path[0] not in self.families:
            hint = suggest(path[0], self.families) or f"put knobs under one of {', '.join(self.families)}"
            raise ScheduleError(f"the schedule names '{path[0]}', which is not one of this program's kernels; {hint}")
        return path[0], path[1:]

    def _allowed(self, part: Part, pins: Schedule) -> list[Way]:
        by_family, switches = self.read_pins(pins)
        return part.allowed(by_family, **switches)

    def alternatives(self, part: Part, pins: Schedule) -> list[Sequence[Family]]:
        """The ways to compute a part that the pins allow, and that are worth comparing."""
        return [way.families for way in rivals(self._allowed(part, pins))]

    def choose(self, pins: Schedule, winners: Mapping[str, Schedule] | None = None) -> Choice:
        """The winners, wherever they fit this variant and the pins, and otherwise the model's favourite."""
        by_family, choice = self.read_pins(pins)[0], Choice()
        for part in self.parts:
            found = self.reused(part, pins, winners or {})
            choice.update(found or self._default(self.alternatives(part, pins), by_family))
        return choice

    def reused(self, part: Part, pins: Schedule, winners: Mapping[str, Schedule]) -> Choice:
        """The winners for this part, or nothing if they do not fit."""
        by_family = self.read_pins(pins)[0]
        return next(filter(None, (self._reuse(w.families, winners, by_family) for w in self._allowed(part, pins))), {})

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
                if not choices and families is alternatives[-1]:
                    raise
        return min(choices, key=self._preference) if len(choices) > 1 else choices[0]

    def _preference(self, choice: Choice) -> float:
        kernels = [kernel for name, schedule in choice.items() for kernel in self.families[name].lower(schedule)]
        return estimate_us(kernels, self.device)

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
