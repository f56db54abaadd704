"""The Kernel class: a program that can be called, tuned and inspected."""

import copy
import sys
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tcjit import comprehension, handles
from tcjit.codegen.device import TYPICAL_GPU, DeviceModel, named_gpu
from tcjit.codegen.plan import Plan
from tcjit.codegen.printer import to_source
from tcjit.codegen.variant import Variant
from tcjit.comprehension import Comprehension, Described, Placeholder
from tcjit.errors import OptionsError, TuningWarning
from tcjit.files import StrPath
from tcjit.lang import reference
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import Array
from tcjit.messages import warn
from tcjit.options.options import Options, OptionsLike, as_options, cache_file
from tcjit.options.winners import Winner, merged
from tcjit.pytorch.probes import is_compiling, is_watched
from tcjit.recompiling import Recompilations
from tcjit.runtime import warm
from tcjit.runtime.arguments import Argument, Number, read_argument, read_outputs, scalar_value
from tcjit.runtime.arrays.transfer import to_host
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call import Call, Executable, variant_of
from tcjit.runtime.compiler import compile_plan
from tcjit.runtime.gpu import gpu, gpu_count
from tcjit.runtime.launch_cpu import CpuExecutable, cpu_model
from tcjit.runtime.launch_gpu import GpuExecutable
from tcjit.runtime.placement import choose_device
from tcjit.runtime.resizing import WarmCalls
from tcjit.selection import Selection

_CALL_KEYWORDS = ("out", "outputs", "options", "device", "cache")


class Kernel:
    """Made by `tcjit.define` and `tcjit.load`. It compiles once for each set of sizes, layouts and device."""

    def __init__(
        self,
        parsed: Comprehension,
        options: OptionsLike = None,
        training: bool = False,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self._comprehension = parsed
        self._training, self._backward = training, backward
        self._gradients: dict[Hashable, Kernel] = {}
        self._handle = handles.register(self, self.name, parsed.function.identity, backward)
        self._options = Options().updated_with(as_options(options))
        self._winners: list[Winner] = []
        self._executables: dict[Hashable, list[Executable]] = {}  # those of one bucket differ in their guards
        self._warm = WarmCalls()
        self._recompilations = Recompilations()
        self._has_warned = False

    @property
    def name(self) -> str:
        return self._comprehension.function.name

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """Runs the program. Gives one result bare, and several as a tuple.

        Inputs may be given by name. The other keywords are:

        - `out` (or `outputs`): an array for each result, to be filled wherever it lives.
        - `options`: Options, a YAML file, a dict or a preset name.
        - `device`: "cpu", "cuda", "cuda:1" or a GPU's number. Otherwise the call runs where its inputs are.
        - `cache`: the prefix that `autotune` was given.
        """
        if is_compiling():
            from tcjit.pytorch.operator import call_operator

            ordered, given = self._sort_arguments(inputs, keywords)
            return call_operator(self, ordered, **given)
        if not keywords and not (calls := self._warm).is_under_mode():
            key, values = warm.signature(inputs)
            if (repeat := calls.by_key.get(key)) and (results := repeat(values, inputs)):
                return results[0] if len(results) == 1 else tuple(results)
        ordered, given = self._sort_arguments(inputs, keywords)
        made = self._run(ordered, **given)
        return made[0] if len(made) == 1 else made

    def _sort_arguments(
        self, positional: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs in order, and the call's own keywords."""
        if len(positional) == len(self._comprehension.inputs) and len(keywords) == ("out" in keywords):
            return positional, keywords  # the commonest cases, in which there is nothing to sort
        unfilled = self._unfilled(positional)
        given = {name: keywords.pop(name) for name in list(keywords) if name in _CALL_KEYWORDS and name not in unfilled}
        inputs = self._comprehension.in_order(positional, keywords)
        if "outputs" in given:
            given.setdefault("out", given.pop("outputs"))
        return inputs, given

    def _run(
        self,
        inputs: Sequence[Any],
        out: Any = None,
        options: OptionsLike = None,
        device: Any = None,
        cache: StrPath | None = None,
    ) -> tuple[Any, ...]:
        own = call_options(options, cache)
        if not self._warm.is_under_mode() and (repeated := self._repeat(inputs, out, own, device)):
            return repeated
        if is_watched([*inputs, *_listed(out)]):
            from tcjit.pytorch.dispatch import dispatch

            return dispatch(self, inputs, out, own, device)
        return self._execute(inputs, out, own, device)

    def _repeat(self, inputs: Sequence[Any], out: Any, own: Options | None, device: Any) -> tuple[Any, ...] | None:
        """The results, if a warm call fits."""
        if not (supplied := _listed(out)) and out is not None:
            return None
        key, values = warm.signature(arrays := [*inputs, *supplied])
        if key is not None and all(map(_is_writable, supplied)):
            for repeat in self._warm.candidates(key, _asked(supplied, own, device), arrays):
                if (made := repeat(list(values), arrays)) is not None:
                    return tuple(made or map(_written, supplied))
        return None

    def _execute(self, inputs: Sequence[Any], out: Any, own: Options | None, device: Any) -> tuple[Any, ...]:
        """Runs on the arrays' memory, unseen by PyTorch."""
        if repeated := self._repeat(inputs, out, own, device):
            return repeated
        supplied = _listed(out)
        arguments = list(map(read_argument, self._comprehension.inputs, inputs))
        bound = self._comprehension.bind(arguments)
        given = [None] * len(bound.program.results) if out is None else supplied
        outputs = read_outputs(bound, given)
        ordinal = choose_device(bound.program, arguments, outputs, device)
        call = Call(bound, arguments, outputs, ordinal)
        made, executable = call.run(lambda variant: self._executable(bound, variant, ordinal, self._selection(own)))
        if prepared := warm.prepare(call, [*inputs, *supplied], executable):
            self._warm.keep(*prepared, _asked(supplied, own, device), call)
        return tuple(new if old is None else _written(old) for new, old in zip(made, given, strict=True))

    def _unfilled(self, positional: Sequence[Any]) -> Sequence[str]:
        return self._comprehension.inputs[len(positional) :]

    def _selection(self, options: OptionsLike, cache: StrPath | None = None) -> Selection:
        tuned = Options()
        tuned.tuned = self._winners
        effective = self._options.updated_with(tuned).updated_with(as_options(call_options(options, cache)))
        return Selection(self._comprehension.function, effective)

    def _executable(self, bound: Bound, variant: Variant, ordinal: int | None, selection: Selection) -> Executable:
        key = bound.program, bound.key, variant.in_bucket(bound)[0].key, ordinal, selection.options.key
        known = self._executables.setdefault(key, [])
        for executable in known:
            if executable.recipe.admits(bound.sizes):
                return executable
        self._recompilations.note(bound, self._comprehension.dynamic(bound.program).sizes)
        device = None if ordinal is None else gpu(ordinal)
        plan = selection.fitted(Plan(bound, variant, device.model if device else cpu_model(), selection.tf32))
        self._warn_once(selection.misfit(plan) or selection.other_device(plan))
        recipe = compile_plan(plan, selection.choice(plan), selection.fast_math, device)
        known.append(executable := GpuExecutable(recipe, device) if device else CpuExecutable(recipe))
        return executable

    def _warn_once(self, advice: str | None) -> None:
        if advice and not self._has_warned:
            self._has_warned = True
            warn(f"{self.name} {advice}", TuningWarning)

    def autotune(
        self,
        /,
        *inputs: Any,
        options: OptionsLike = None,
        cache: StrPath | bool | None = None,
        progress: bool | None = None,
        **keywords: Any,
    ) -> Options:
        """Searches for the fastest schedules, which later calls then use, and returns them.

        Inputs are arrays on any device, or shape tuples. They are never written. The tuner's keywords are:

        - `gpus`: "0,1", a list or "all". Otherwise the inputs' GPU, or the CPU for host arrays.
        - `budget`: wall-clock seconds; 60 unless `generations` is given.
        - `pop_size`, `generations`, `crossover_rate`, `mutation_rate`, `number_elites`, `seed`: the search.
        - `threads`: how many compilations run at once.
        - `report`: an HTML page to write.
        - `ray`: the address of a cluster to tune on.

        `cache` is the prefix of a YAML file to save to. `progress` is on by default only in a terminal.
        If inputs require gradients, or the kernel was defined for `training`, the backward kernel is tuned too.
        """
        from tcjit.training import autotune_for_training

        return autotune_for_training(self, inputs, options, cache, progress, keywords)

    def grad(self, *wrt: str) -> "Kernel":
        """The kernel that gives the gradients of the named inputs; by default, of all that are floating-point.

        It takes this kernel's inputs, and then the gradient of each result.
        """
        from tcjit.gradients import gradient_of

        return gradient_of(self, wrt)

    def _adopt(self, winners: Sequence[Winner]) -> None:
        self._winners = merged(self._winners, winners)
        self._warm = WarmCalls()

    def _plan(self, inputs: Sequence[Described], device: DeviceModel, tf32: bool = False) -> Plan:
        """The plan of a call on these inputs, if its results are newly allocated."""
        in_place = {
            name: each
            for name, each in zip(self._comprehension.inputs, inputs, strict=True)
            if isinstance(each, Number)
            or (isinstance(each, View) and each.is_aligned and (each.gpu is not None) == device.is_gpu)
        }
        return Plan(self._comprehension.bind(inputs), variant_of(in_place, device.is_gpu), device, tf32)

    def _selected_plan(self, inputs: Sequence[Described], device: DeviceModel, selection: Selection) -> Plan:
        """That plan, with the precision and the grouping that the selection asks for."""
        return selection.fitted(self._plan(inputs, device, selection.tf32))

    def source(
        self,
        /,
        *inputs: Any,
        target: str | None = None,
        options: OptionsLike = None,
        gpu_model: Any = None,
        **named: Any,
    ) -> str:
        """The generated Python for "cuda" or "cpu"; by default, for where the inputs are. It needs no GPU.

        `gpu_model`, such as "RTX 4090", is the GPU to plan for in place of this machine's.
        """
        if "gpu_model" in self._unfilled(inputs) and not isinstance(gpu_model, str | None):
            named["gpu_model"], gpu_model = gpu_model, None
        described = self._comprehension.describe(self._comprehension.in_order(inputs, named))
        selection = self._selection(options)
        plan = self._selected_plan(described, target_model(target, described, gpu_model), selection)
        self._warn_once(selection.misfit(plan))
        kernels = plan.lower(selection.choice(plan))
        return "\n\n".join(to_source(kernel, plan.device, selection.fast_math) for kernel in kernels)

    def reference(self, /, *inputs: Any, **named: Any) -> Any:
        """The results as NumPy arrays, from a slow evaluator that shares nothing with code generation."""
        arguments = list(map(read_argument, self._comprehension.inputs, self._comprehension.in_order(inputs, named)))
        bound = self._comprehension.bind(arguments)
        results = tuple(reference.evaluate(bound, host_values(bound, arguments, bound.program.inputs)).values())
        return results[0] if len(results) == 1 else results

    def __str__(self) -> str:
        return comprehension.program_text(self._comprehension.function)

    def __repr__(self) -> str:
        return f"<tcjit.Kernel {self.name}({', '.join(self._comprehension.inputs)})>"

    def __reduce__(self) -> Any:
        parsed = self._comprehension
        state = parsed.function, parsed.defaults, self._options, self._winners
        return _unpickle, (*state, parsed.dynamic_names, self._training, self._backward)


def call_options(options: OptionsLike, cache: StrPath | bool | None) -> Options | None:
    if cache and cache is not True and cache_file(cache).exists():
        return as_options(cache_file(cache)).updated_with(as_options(options))
    return None if options is None else as_options(options)


def without_pins(options: Options) -> Options:
    """A backward kernel shares precision and winners, but pinned knobs name the forward kernel's axes."""
    shared = copy.copy(options)
    shared.schedule = {}
    return shared


def _listed(out: Any) -> Sequence[Any]:
    return () if out is None else out if isinstance(out, (list, tuple)) else (out,)


def _asked(supplied: Sequence[Any], own: Options | None, device: Any) -> Hashable:
    """What a call asks for, beside its arrays. A plain call has only their signature as its key."""
    if not supplied and device is None and own is None:
        return None
    return len(supplied), str(device), own.key if own else None


def _is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def _unpickle(
    function: Any,
    defaults: Mapping[str, Any],
    options: Options,
    winners: Sequence[Winner],
    dynamic: Sequence[str] = (),
    training: bool = False,
    backward: Callable[..., Any] | None = None,
) -> Kernel:
    kernel = Kernel(Comprehension(function, defaults, warn=False).with_dynamic(dynamic), options, training, backward)
    kernel._adopt(winners)
    return kernel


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


def host_values(bound: Bound, inputs: Sequence[Described], names: Container[str]) -> dict[str, Array]:
    """Those of the named inputs that have values, as NumPy arrays."""

    def value(name: str, argument: Argument) -> Array:
        if isinstance(argument, View):
            return to_host(argument)
        return np.array(scalar_value(name, argument.value, bound.dtype(name)), bound.dtype(name).numpy)

    pairs = zip(bound.program.inputs, inputs, strict=True)
    return {name: value(name, each) for name, each in pairs if name in names and not isinstance(each, Placeholder)}


def _written(array: Any) -> Any:
    """Autograd must know when a tensor that it saved has been overwritten."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        torch._C._increment_version((array,))
    return array
