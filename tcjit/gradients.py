"""Kernels that are derived from other kernels."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tcjit import handles
from tcjit.comprehension import Comprehension, Described, Types, outline
from tcjit.errors import ArgumentError, Error, ShapeError
from tcjit.kernel import Kernel, without_pins
from tcjit.lang.binding import Bound
from tcjit.lang.check import InputType
from tcjit.lang.dtypes import BY_NAME
from tcjit.lang.gradient import differentiable, differentiate, refuse_unknown_inputs
from tcjit.lang.parser import parse_function
from tcjit.lang.source import Source
from tcjit.options.options import Options
from tcjit.options.winners import Winner
from tcjit.pytorch.probes import is_compiling, tensors_in

TypesOf = Callable[[Comprehension, Sequence[Any]], Types]


def gradient_of(kernel: Kernel, wrt: Sequence[str]) -> Kernel:
    wrt = tuple(wrt)
    if isinstance(kernel, Deferred):
        return Deferred(kernel, wrt)
    refuse_unknown_inputs(kernel.name, kernel._comprehension.inputs, wrt)
    return derive(kernel, None, wrt) if kernel._comprehension.declared else Deferred(kernel, wrt)


def derive(kernel: Kernel, types: Types, wrt: Sequence[str] = (), of: Sequence[str] = ()) -> Kernel:
    """The kernel that passes the gradients `of` some results back to the inputs `wrt`. Both default to all."""
    program = kernel._comprehension.program(types)
    key = (
        types,
        tuple(wrt or differentiable(program, program.inputs)),
        tuple(of or differentiable(program, program.results)),
    )
    return kernel._gradients.get(key) or kernel._gradients.setdefault(key, _Gradient(kernel, *key))


def concrete(
    kernel: Kernel, values: Sequence[Any], types_of: TypesOf, named: Mapping[str, Any] | None = None
) -> Kernel:
    """`kernel` itself, unless it is still to be derived for these arguments."""
    if not isinstance(kernel, Deferred):
        return kernel
    forward = concrete(kernel._forward, values, types_of, named)
    parsed = forward._comprehension
    own = {name: value for name, value in (named or {}).items() if name in parsed.inputs[len(values) :]}
    kernel._latest = derive(forward, types_of(parsed, parsed.in_order(values[: len(parsed.inputs)], own)), kernel._wrt)
    return kernel._latest


@cache
def from_handle(handle: str) -> Kernel:
    """A graph that PyTorch loads from disk may name a gradient that this process has not derived yet."""
    origin, _, derivation = handle.rpartition("/")
    if origin:
        types, wrt, of = json.loads(derivation)
        types = types and tuple(InputType(BY_NAME[dtype], rank, is_number) for dtype, rank, is_number in types)
        return derive(from_handle(origin), types, wrt, of)
    kernel: Kernel | None = handles.find(handle)
    if kernel is None:
        raise ArgumentError(f"this graph calls the kernel {handle}, which this process has not defined; trace it again")
    return kernel


class _Derived(Comprehension):
    """A header cannot say that a gradient has its result's shape, so this checks it."""

    def __init__(self, forward: Comprehension, types: Types, wrt: Sequence[str], of: Sequence[str]) -> None:
        self._forward, self._of, program = forward, of, forward.program(types)
        self._results = program.results
        function = parse_function(Source(differentiate(program, wrt, of), f"<gradient of {program.name}>"))
        own = dict(zip([*forward.inputs, *of], (each.name.text for each in function.inputs), strict=True))
        super().__init__(function, {own[name]: value for name, value in forward.defaults.items()}, warn=False)
        moving, derived = forward.dynamic(program).sizes, self.program(None)
        dynamic = [own[name] for name in program.scalar_sizes if name in moving]
        for name, new_name in own.items():
            box = program.tensors[name].box
            dynamic += [f"{new_name}.{dim}" for dim, found in enumerate(box) if found.length.names & moving.keys()]
        self.with_dynamic([name for name in dynamic if "." in name or name in derived.scalar_sizes])

    def in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """A caller may pass something for an integer result too."""
        count = len(self._forward.inputs)
        if len(positional) == count + len(self._results):
            given = zip(self._results, positional[count:], strict=True)
            positional = [*positional[:count], *(value for name, value in given if name in self._of)]
        return super().in_order(positional, named)

    def bind(self, inputs: Sequence[Described]) -> Bound:
        count = len(self._forward.inputs)
        bound = self._forward.bind(inputs[:count])
        for result, name, given in zip(self._of, self.inputs[count:], inputs[count:], strict=True):
            if given.shape != bound.shape(result):
                message = f"'{name}' must have the shape of '{result}', {bound.shape(result)}, but has {given.shape}"
                raise ShapeError(f"{self.function.name}: {message}")
        return replace(super().bind(inputs), forward=bound)


class _Gradient(Kernel):
    def __init__(self, forward: Kernel, types: Types, wrt: Sequence[str], of: Sequence[str]) -> None:
        super().__init__(
            _Derived(forward._comprehension, types, wrt, of), without_pins(forward._selection(None).options)
        )
        self._origin = forward, types, wrt, of
        spelled = types and [(str(each.dtype), each.rank, each.is_number) for each in types]
        self._handle = f"{forward._handle}/{json.dumps([spelled, wrt, of])}"

    def __reduce__(self) -> Any:
        return _derive_again, (*self._origin, self._winners)


def _derive_again(kernel: Kernel, types: Types, wrt: Sequence[str], of: Sequence[str], winners: list[Winner]) -> Kernel:
    gradient = derive(kernel, types, wrt, of)
    gradient._adopt(winners)
    return gradient


def _described_types(parsed: Comprehension, values: Sequence[Any]) -> Types:
    if parsed.declared:
        return None
    pairs = zip(parsed.inputs, values, strict=True)
    return parsed.types(parsed.describe([outline(name, x) if tensors_in([x]) else x for name, x in pairs]))


class Deferred(Kernel):
    """The gradient of a short form: a kernel for each choice of types. Its text is that of the last one used."""

    def __init__(self, forward: Kernel, wrt: tuple[str, ...]) -> None:
        self._forward, self._wrt = forward, wrt
        self._latest: Kernel | None = None
        self._handle = handles.register(self, self.name, (forward._handle, wrt))

    @property
    def name(self) -> str:
        return f"{self._forward.name}_grad"

    def __getattr__(self, name: str) -> Any:
        """The command line works on a kernel's parts."""
        if name not in ("_comprehension", "_options", "_winners"):
            raise AttributeError(f"'Kernel' object has no attribute '{name}'")
        return getattr(self._likeliest(), name)

    def _adopt(self, winners: Sequence[Winner]) -> None:
        self._likeliest()._adopt(winners)

    def _likeliest(self) -> Kernel:
        if self._latest:
            return self._latest
        forward = self._forward._likeliest() if isinstance(self._forward, Deferred) else self._forward
        return derive(forward, forward._comprehension.guessed_types(), self._wrt)

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if is_compiling():
            from tcjit.pytorch.operator import call_operator

            return call_operator(self, inputs, **keywords)
        return concrete(self, inputs, _described_types, keywords)(*inputs, **keywords)

    def autotune(self, /, *inputs: Any, **keywords: Any) -> Options:
        return concrete(self, inputs, _described_types, keywords).autotune(*inputs, **keywords)

    def source(self, /, *inputs: Any, **keywords: Any) -> str:
        return concrete(self, inputs, _described_types, keywords).source(*inputs, **keywords)

    def reference(self, /, *inputs: Any, **named: Any) -> Any:
        return concrete(self, inputs, _described_types, named).reference(*inputs, **named)

    def __str__(self) -> str:
        try:
            return str(self._likeliest())
        except Error:  # the program does not take float32 data
            return f"# {self.name} is derived at its first call, for the types of its arguments"

    def __repr__(self) -> str:
        return f"<tcjit.Kernel {self.name}>"

    def __reduce__(self) -> Any:
        return Deferred, (self._forward, self._wrt)
