"""One call, in full generality: bring the arrays to the device, launch, and deliver the results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tcjit.codegen.planner.variant import Variant
from tcjit.lang.binding import Bound, Shape
from tcjit.lang.dtypes import DType
from tcjit.runtime.arrays.libraries import result_of
from tcjit.runtime.arrays.memory import PLAIN
from tcjit.runtime.arrays.transfer import borrowed, copy
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call.arguments import Argument, in_memory_if_complex, scalar_value
from tcjit.runtime.call.placement import model_for_results
from tcjit.runtime.cpu.launch import CpuExecutable
from tcjit.runtime.cuda.device import gpu
from tcjit.runtime.cuda.driver import LEGACY_STREAM
from tcjit.runtime.cuda.faults import faults
from tcjit.runtime.cuda.launch import GpuExecutable
from tcjit.runtime.recipe import Sizing
from tcjit.support.host_memory import require_host_memory

Executable = CpuExecutable | GpuExecutable


def variant_of(in_place: Mapping[str, Argument], for_gpu: bool, continued: frozenset[str] = frozenset()) -> Variant:
    """`in_place` has the numbers, and the arrays that kernels use as they are."""
    views = {name: each for name, each in in_place.items() if isinstance(each, View)}
    layouts = {name: layout for name, view in views.items() if (layout := view.in_parts().layout(for_gpu))}
    return Variant(layouts, frozenset(in_place.keys() - views.keys()), continued)


class GeneralCall:
    """Work goes on the stream of the first array that is on the device, and memory comes from its library."""

    def __init__(
        self, bound: Bound, inputs: Sequence[Argument], outputs: Sequence[View | None], ordinal: int | None
    ) -> None:
        self.bound, self.inputs, self.outputs, self.ordinal = bound, inputs, outputs, ordinal
        self.gpu = None if ordinal is None else gpu(ordinal)
        self.resident = [each for each in (*inputs, *outputs) if isinstance(each, View) and each.gpu == ordinal]
        leads = self.gpu and self.resident and self.resident[0].library.frees_in_stream_order
        self.stream = self.resident[0].stream if leads else LEGACY_STREAM
        self.allocator = self.resident[0].library if leads else PLAIN
        self.copied = False  # whether any array had to be moved
        self.variant = Variant()  # as it is for the whole bucket
        self.sizing: Sizing | None = None

    def run(self, executable_for: Callable[[Variant], Executable]) -> tuple[list[Any], Executable]:
        """Gives a new array for each result that the caller gave none for, and None for the others."""
        program = self.bound.program
        if self.gpu:
            faults.raise_before_launch(self.gpu, self.stream)
        else:
            faults.raise_pending()
        self._require_memory()
        finals = [out or self._new_result(name) for name, out in zip(program.results, self.outputs, strict=True)]
        with borrowed([*self.resident, *finals], self.ordinal, self.stream):
            executable = self._fill(finals, executable_for)
        if any(final.gpu is None for final in finals) or not self.gpu:
            faults.raise_pending()
        made = [None if out else result_of(final) for out, final in zip(self.outputs, finals, strict=True)]
        return made, executable

    def views(self, count: int) -> dict[int, View]:
        """The arrays among the first so many of its inputs and outputs, by their positions."""
        return {at: each for at, each in enumerate((*self.inputs, *self.outputs)[:count]) if isinstance(each, View)}

    def _fill(self, finals: Sequence[View], executable_for: Callable[[Variant], Executable]) -> Executable:
        program = self.bound.program
        passed = zip(program.inputs, self.inputs, strict=True)
        given = {name: in_memory_if_complex(self.bound, name, each) for name, each in passed}
        self.copied |= any(new is not old for new, old in zip(given.values(), self.inputs, strict=True))
        updated = self._updated(given, dict(zip(program.results, finals, strict=True)))
        placed = {name: updated.get(name) or self._usable(each, updated.values()) for name, each in given.items()}
        continued = {name: out for name, out in zip(program.results, self.outputs, strict=True) if out}
        continued = {name: continued[name] for name in sorted(program.continued_results & continued.keys())}
        earlier = [self._copy_of(out) for out in continued.values()]
        arrays = {name: each for name, each in placed.items() if isinstance(each, View)}
        targets = {
            name: updated.get(name) or self._target(final, [*arrays.values(), *finals[:at]])
            for at, (name, final) in enumerate(zip(program.results, finals, strict=True))
        }
        variant = variant_of(placed | targets, self.gpu is not None, frozenset(continued))
        executable = executable_for(variant)
        self.variant, sizes = variant.in_bucket(self.bound)
        self.sizing = executable.recipe.sizing(sizes) if sizes else None
        self._require_memory(executable.workspace_bytes)
        workspace = self._temporary((executable.workspace_bytes,), DType.UINT8) if executable.workspace_bytes else None
        arguments = [
            each.pointer if isinstance(each, View) else scalar_value(name, each.value, self.bound.dtype(name))
            for name, each in placed.items()
        ] + [view.pointer for view in (*earlier, *map(targets.__getitem__, program.new_results))]
        if isinstance(executable, GpuExecutable):
            executable.run(arguments, workspace.pointer if workspace else 0, self.stream, sizing=self.sizing)
        else:
            executable.run(arguments, workspace.pointer if workspace else 0, sizing=self.sizing)

        for final, target in zip(finals, targets.values(), strict=True):
            if target is not final:
                copy(self._on_our_stream(final), target)
        return executable

    def _require_memory(self, workspace_bytes: int = 0) -> None:
        """A GPU refuses what it cannot hold, but the host grants each piece on its own."""
        if not self.gpu:
            fresh = [name for name, out in zip(self.bound.program.results, self.outputs, strict=True) if not out]
            require_host_memory(sum(map(self.bound.nbytes, fresh)) + workspace_bytes, "the results and temporaries")

    def _new_result(self, name: str) -> View:
        model, (shape, dtype) = model_for_results(self.inputs), self.bound.array_type(name)
        if model is None:
            return PLAIN.empty(shape, dtype, None)
        return model.library.empty(shape, dtype, model.gpu)

    def _temporary(self, shape: Shape, dtype: DType) -> View:
        return self.allocator.empty(shape, dtype, self.ordinal)

    def _on_our_stream(self, view: View) -> View:
        if self.gpu and view.gpu == self.ordinal:
            return replace(view, stream=self.stream, library=self.allocator)
        return view

    def _copy_of(self, view: View) -> View:
        self.copied = True
        fresh = self._temporary(view.shape, view.dtype)
        copy(fresh, self._on_our_stream(view))
        return fresh

    def _usable(self, argument: Argument, updated: Iterable[View]) -> Argument:
        if not isinstance(argument, View):
            return argument
        is_usable = argument.gpu == self.ordinal and argument.is_aligned and not any(map(argument.may_overlap, updated))
        return argument if is_usable else self._copy_of(argument)

    def _updated(self, inputs: Mapping[str, Argument], finals: Mapping[str, View]) -> dict[str, View]:
        """Where kernels find each input that they update."""
        found: dict[str, View] = {}
        for name in self.bound.program.updated:
            found[name] = target = self._target(finals[name], list(found.values()))
            if target is not (view := inputs[name]) and isinstance(view, View):
                self.copied = True
                copy(target, self._on_our_stream(view))
        return found

    def _target(self, final: View, others: Sequence[View]) -> View:
        """Where kernels write a result: in its final place, unless that is elsewhere or in their way."""
        in_the_way = final.may_overlap_itself or any(map(final.may_overlap, others))
        if final.gpu == self.ordinal and final.is_aligned and not in_the_way:
            return final
        self.copied = True
        return self._temporary(final.shape, final.dtype)
