"""The one owner of compilation: select, plan, choose, lower, print, and then build."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tcjit.codegen.device import TYPICAL_GPU, DeviceModel, named_gpu
from tcjit.codegen.ir.statements import DeviceKernel
from tcjit.codegen.planner.pins import Pins
from tcjit.codegen.planner.variant import Variant
from tcjit.codegen.schedule import Choice
from tcjit.errors import OptionsError, PerformanceWarning, RecompilationWarning, TuningWarning
from tcjit.jit.advice import faster_spelling
from tcjit.jit.comprehension import Comprehension, Described, Placeholder
from tcjit.jit.selection import Selection
from tcjit.lang.binding import Bound
from tcjit.options.options import Options, OptionsLike, as_options, call_options
from tcjit.options.winners import Winner, merged
from tcjit.runtime.arrays.view import View
from tcjit.runtime.binaries.build import compiled, job_for, make_recipe
from tcjit.runtime.binaries.toolchain import Job
from tcjit.runtime.call.arguments import Scalar
from tcjit.runtime.call.fast_path_sizes import WarmCalls
from tcjit.runtime.call.general import Executable, variant_of
from tcjit.runtime.cpu.launch import CpuExecutable, cpu_model
from tcjit.runtime.cuda.device import Gpu, gpu, gpu_count
from tcjit.runtime.cuda.launch import GpuExecutable
from tcjit.runtime.recipe import Recipe
from tcjit.support.files import StrPath
from tcjit.support.forking import exclusively
from tcjit.support.memo import forgetting_afterwards
from tcjit.support.messages import warn

if TYPE_CHECKING:
    from tcjit.jit.bundles.shipped import Shipped

_RECOMPILATIONS_TO_WARN = 8


@dataclass(frozen=True)
class Lowered:
    """A program's kernels in launch order, each with its printed source, and the choices that led to them."""

    pins: Pins
    choice: Choice
    kernels: Sequence[DeviceKernel]
    jobs: Sequence[Job]


class Compiler:
    """One function's options and winners, and all that has been compiled from them."""

    def __init__(self, parsed: Comprehension, options: OptionsLike = None) -> None:
        self.parsed, self.options = parsed, Options().updated_with(as_options(options))
        self.winners: list[Winner] = []
        self.executables: dict[Hashable, list[Executable]] = {}  # those of one bucket differ in their guards
        self.shipped: Shipped | None = None  # code from a bundle, which is used where it fits
        self.warm = WarmCalls()
        self.recorded: dict[Hashable, Any] = {}  # what runs in place of calls that autograd records
        self._recompilations = _Recompilations()
        self._has_warned = self._has_advised = False

    def select(self, options: OptionsLike = None, cache: StrPath | None = None) -> Selection:
        """The function's own options, then its winners, then what a call adds."""
        tuned = Options()
        tuned.tuned = self.winners
        effective = self.options.updated_with(tuned).updated_with(as_options(call_options(options, cache)))
        return Selection(self.parsed.function, effective)

    def specialise(self, inputs: Sequence[Described], device: DeviceModel) -> tuple[Bound, Variant, DeviceModel]:
        """What selects the code of a call on these inputs, if its results are newly allocated."""
        bound = self.parsed.bind(inputs)
        in_place = {
            name: each
            for name, each in zip(self.parsed.inputs, inputs, strict=True)
            if (isinstance(each, Scalar) and name not in bound.program.pairs)
            or (isinstance(each, View) and each.is_aligned and (each.gpu is not None) == device.is_gpu)
        }
        return bound, variant_of(in_place, device.is_gpu), device

    def unset_numbers(self, inputs: Sequence[Described]) -> set[str]:
        """The scalars of which only the shape is given. A caller would pass them as numbers."""
        typed = self.parsed.function.declared_dtypes.keys() - self.parsed.bind(inputs).program.updated
        pairs = zip(self.parsed.inputs, inputs, strict=True)
        return {name for name, each in pairs if isinstance(each, Placeholder) and not each.shape and name in typed}

    def plan(self, inputs: Sequence[Described], device: DeviceModel, selection: Selection) -> Pins:
        """A plan with its pins, for a new search, which the stored winner must not steer."""
        pins = selection.read_pins(selection.plan(*self.specialise(inputs, device), follows_winner=False))
        self._warn_once(selection.misfit(pins) if pins.stale else None)
        return pins

    @exclusively()
    @forgetting_afterwards()
    def lower(self, bound: Bound, variant: Variant, device: DeviceModel, selection: Selection) -> Lowered:
        plan = selection.plan(bound, variant, device)
        pins = selection.read_pins(plan)
        self._warn_once(selection.misfit(pins))
        choice = selection.choice(pins)
        kernels = plan.lower(choice)
        self._warn_once(None if self._has_warned else selection.outdated(pins, kernels))
        if not (self._has_advised or selection.pins) and (
            advice := faster_spelling(self.parsed, plan, choice, kernels)
        ):
            self._has_advised = True
            warn(advice, PerformanceWarning)
        return Lowered(pins, choice, kernels, [job_for(kernel, plan, selection.fast_math) for kernel in kernels])

    def executable(self, bound: Bound, variant: Variant, ordinal: int | None, selection: Selection) -> Executable:
        key = bound.program, bound.key, variant.in_bucket(bound)[0].key, ordinal, selection.options.key
        known = self.executables.setdefault(key, [])
        for executable in known:
            if executable.recipe.admits(bound.sizes):
                return executable
        device = None if ordinal is None else gpu(ordinal)
        recipe = self.shipped.recipe(bound, variant, device, selection.options) if self.shipped else None
        recipe = recipe or self._compile(bound, variant, device, selection)
        known.append(executable := GpuExecutable(recipe, device) if device else CpuExecutable(recipe))
        return executable

    def _compile(self, bound: Bound, variant: Variant, device: Gpu | None, selection: Selection) -> Recipe:
        self._recompilations.note(bound, self.parsed.dynamic(bound.program).sizes)
        lowered = self.lower(bound, variant, device.model if device else cpu_model(), selection)
        self._warn_once(selection.other_device(lowered.pins.plan))
        return make_recipe(lowered.pins.plan, lowered.kernels, compiled(lowered.jobs, device))

    def adopt(self, winners: Sequence[Winner]) -> None:
        self.winners = merged(self.winners, winners)
        self.warm.clear()
        self.recorded.clear()

    def _warn_once(self, advice: str | None) -> None:
        if advice and not self._has_warned:
            self._has_warned = True
            warn(f"{self.parsed.function.name} {advice}", TuningWarning)


class _Recompilations:
    """Warns of sizes that keep changing. A new bucket, device, dtype, layout or schedule does not count."""

    def __init__(self) -> None:
        self._seen: list[Mapping[str, int]] = []

    def note(self, bound: Bound, dynamic: Mapping[str, object]) -> None:
        sizes = {name: size for name, size in bound.sizes.items() if name not in dynamic}
        if len(self._seen) > _RECOMPILATIONS_TO_WARN or sizes in self._seen:
            return
        self._seen.append(sizes)
        if len(self._seen) <= _RECOMPILATIONS_TO_WARN:
            return
        values = {
            name: list(dict.fromkeys(each[name] for each in self._seen if name in each))
            for each in self._seen
            for name in each
        }
        most = max(map(len, values.values()))
        names = [name for name, seen in values.items() if len(seen) == most]
        changing = f"size {names[0]} keeps" if len(names) == 1 else f"sizes {' and '.join(names)} keep"
        warn(
            f"{bound.program.name} has been recompiled {_RECOMPILATIONS_TO_WARN} times, because the"
            f" {changing} changing ({', '.join(map(str, values[names[0]]))});"
            f" define it with dynamic={tuple(names)} to compile once for each power of two",
            RecompilationWarning,
        )


def target_model(target: str | None, inputs: Sequence[Described] = (), gpu_model: str | None = None) -> DeviceModel:
    ordinals = [each.gpu for each in inputs if isinstance(each, View) and each.gpu is not None]
    if target not in (None, "cpu", "cuda"):
        raise OptionsError(f"the target must be 'cuda' or 'cpu', not {target!r}")
    if gpu_model is not None:
        if target == "cpu":
            raise OptionsError("a GPU model needs the target 'cuda', not 'cpu'")
        return named_gpu(gpu_model)
    if target == "cpu" or (target is None and not ordinals):
        return cpu_model()
    return gpu(ordinals[0] if ordinals else 0).model if gpu_count() else TYPICAL_GPU
