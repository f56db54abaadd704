"""The comprehension that `vmap` calls, whose mapped arguments have the batch as their first dimension."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tcjit.jit.comprehension import Comprehension, Described, Placeholder, Types
from tcjit.lang import syntax
from tcjit.lang.batching import batch_names, batched, varying_tensors
from tcjit.lang.binding import Bound
from tcjit.lang.program import Program


class Batched(Comprehension):
    """The batch's size is dynamic. Its function is that of one item, marked so as to have winners of its own."""

    def __init__(self, single: Comprehension, types: Types, mapped: Collection[str]) -> None:
        self._single, self._types, self._mapped = single, types, mapped
        program, function = single.program(types), single.function
        mark = syntax.Operator(function.span, "vmap")
        inputs, results = (
            tuple(replace(each, dims=(mark, *(each.dims or ()))) if each.name.text in mapped else each for each in side)
            for side in (function.inputs, function.results)
        )
        function = replace(function, inputs=inputs, results=results)
        super().__init__(function, program=replace(batched(program, mapped), fingerprint=function.fingerprint))
        self.with_dynamic([*single.dynamic(program).sizes, batch_names(program)[1]])
        if single.gradient_of:
            forward, forward_types = single.gradient_of
            theirs = [name for name, own in zip(forward.inputs, single.inputs, strict=False) if own in mapped]
            varying = varying_tensors(forward.program(forward_types), theirs)
            self._forward_mapped = theirs = [name for name in forward.inputs if name in varying]
            self.gradient_of = (Batched(forward, forward_types, theirs), None) if theirs else single.gradient_of

    def respelled(self, program: Program, function: syntax.Function) -> Program:
        return program  # advice on spelling is for the function as written

    def bind(self, inputs: Sequence[Described], types: Types = None) -> Bound:
        """One item is checked first, so that an error speaks of the program as it was written."""
        pairs = zip(self.inputs, inputs, strict=True)
        item = [Placeholder(x.shape[1:], x.dtype) if name in self._mapped else x for name, x in pairs]
        of_item, bound = self._single.bind(item, self._types).forward, super().bind(inputs)
        if not self.gradient_of or not of_item:
            return bound
        forward, forward_types = self.gradient_of
        batch = next(x.shape[:1] for name, x in zip(self.inputs, inputs, strict=True) if name in self._mapped)

        def for_forward(name: str, given: Described) -> Described:
            """An input that it updates has the batch there, though the gradient may only read it."""
            if name in of_item.program.scalar_sizes:
                return given
            shape, dtype = of_item.array_type(name)
            return Placeholder((*batch, *shape) if name in self._forward_mapped else shape, dtype)

        return replace(bound, forward=forward.bind(list(map(for_forward, forward.inputs, inputs)), forward_types))
