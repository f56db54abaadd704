"""A function that compiles when it is called. `Kernel` is its public face."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tcjit.errors import ArgumentError
from tcjit.jit import handles
from tcjit.jit.compiler import Compiler
from tcjit.options.options import Options, OptionsLike, call_options
from tcjit.runtime.arrays.tensors import is_compiling, is_watched, mark_written
from tcjit.runtime.arrays.tracers import has_tracers
from tcjit.runtime.call import fast_path
from tcjit.runtime.call.arguments import read_argument, read_outputs
from tcjit.runtime.call.general import GeneralCall
from tcjit.runtime.call.placement import choose_device
from tcjit.support.files import StrPath
from tcjit.support.messages import counted

_CALL_KEYWORDS = ("out", "outputs", "options", "device", "cache")


class Hooks(NamedTuple):
    """How a framework takes over a call: torch.compile, PyTorch in eager mode, and JAX."""

    trace: Callable[..., Any]
    dispatch: Callable[..., tuple[Any, ...]]
    stage: Callable[..., tuple[Any, ...]]


class Saves(NamedTuple):
    """Which function's statements some last results are the values of."""

    function: "JitFunction"
    statements: tuple[int, ...]


class Batches(NamedTuple):
    """Which function this one computes for each item, and which of its inputs and results have the batch first."""

    function: "JitFunction"
    inputs: tuple[bool, ...]
    results: tuple[bool, ...]


class JitFunction:
    """A comprehension, its compiler, and how its gradient is found. `backward` is the user's own."""

    def __init__(self, compiler: Compiler, hooks: Hooks, training: bool = False, backward: Any = None) -> None:
        self.compiler, self.parsed, self.name = compiler, compiler.parsed, compiler.parsed.function.name
        self.hooks, self.training, self.backward = hooks, training, backward
        self.backward_function = getattr(backward, "__tcjit__", None)  # if that is a kernel
        results = [each.name.text for each in self.parsed.function.results]
        # The position among the results, and among the inputs, of each array that is updated in place.
        self.updated = tuple(
            (at, self.parsed.inputs.index(x)) for at, x in enumerate(results) if x in self.parsed.inputs
        )
        self.has_new_results = len(self.updated) < len(results)
        self.gradients: dict[Hashable, JitFunction] = {}
        self.saves: Saves | None = None
        self.batches: Batches | None = None
        pulled_by = backward and (self.backward_function.handle if self.backward_function else uuid.uuid4().hex)
        self.handle = handles.register(self, self.name, self.parsed.function.identity, pulled_by)

    @property
    def continues(self) -> bool:
        return self.parsed.continues

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        ordered, given = self._sort_arguments(inputs, keywords)
        if is_compiling():
            return self.hooks.trace(self, ordered, **given)
        made = self.run(ordered, **given)
        return made[0] if len(made) == 1 else made

    def _sort_arguments(
        self, positional: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The inputs in order, and the call's own keywords."""
        if len(positional) == len(self.parsed.inputs) and len(keywords) == ("out" in keywords):
            return positional, keywords  # the commonest cases, in which there is nothing to sort
        unfilled = self.parsed.unfilled(positional)
        given = {name: keywords.pop(name) for name in list(keywords) if name in _CALL_KEYWORDS and name not in unfilled}
        inputs = self.parsed.in_order(positional, keywords)
        if "outputs" in given:
            given.setdefault("out", given.pop("outputs"))
        return inputs, given

    def run(
        self,
        inputs: Sequence[Any],
        out: Any = None,
        options: OptionsLike = None,
        device: Any = None,
        cache: StrPath | None = None,
    ) -> tuple[Any, ...]:
        own = call_options(options, cache)
        if not self.compiler.warm.is_under_mode() and (repeated := self._repeat(inputs, out, own, device)):
            return repeated
        if is_watched([*inputs, *listed(out)]):
            return self.hooks.dispatch(self, inputs, out, own, device)
        if has_tracers(inputs):
            return self.hooks.stage(self, inputs, out, own, device)
        return self.execute(inputs, out, own, device)

    def _repeat(self, inputs: Sequence[Any], out: Any, own: Options | None, device: Any) -> tuple[Any, ...] | None:
        """The results, if a warm call fits."""
        if not (supplied := listed(out)) and out is not None:
            return None
        key, values = fast_path.signature(arrays := [*inputs, *supplied])
        if key is not None and all(map(fast_path.is_writable, supplied)):
            for repeat in self.compiler.warm.candidates(key, _asked(supplied, own, device), arrays):
                if (made := repeat(list(values), arrays)) is not None:
                    return tuple(made or map(mark_written, supplied))
        return None

    def execute(self, inputs: Sequence[Any], out: Any, own: Options | None, device: Any) -> tuple[Any, ...]:
        """Runs on the arrays' memory, unseen by PyTorch."""
        if repeated := self._repeat(inputs, out, own, device):
            return repeated
        supplied, compiler = listed(out), self.compiler
        arguments = list(map(read_argument, self.parsed.inputs, inputs))
        bound = self.parsed.bind(arguments)
        given = [None] * len(bound.program.results) if out is None else supplied
        outputs = read_outputs(bound, given, arguments)
        ordinal = choose_device(bound.program, arguments, outputs, device)
        call = GeneralCall(bound, arguments, outputs, ordinal)
        made, executable = call.run(lambda variant: compiler.executable(bound, variant, ordinal, compiler.select(own)))
        if prepared := fast_path.prepare(call, [*inputs, *supplied], executable):
            self.compiler.warm.keep(*prepared, _asked(supplied, own, device), call)
        written = dict(enumerate(given)) | {place: inputs[at] for place, at in self.updated}
        return tuple(mark_written(written[at]) if new is None else new for at, new in enumerate(made))


def gradients_by_input(found: Sequence[Any], count: int, real: Sequence[int]) -> dict[int, Any]:
    """A hand-written backward gives a gradient for each of `count` inputs, or for those at the `real` positions."""
    if len(found) not in (count, len(real)):
        expected = counted(count, "gradient")
        raise ArgumentError(f"the backward function must give {expected}, one for each input, but gave {len(found)}")
    return dict(zip(range(count) if len(found) == count else real, found, strict=True))


def listed(out: Any) -> Sequence[Any]:
    return () if out is None else out if isinstance(out, (list, tuple)) else (out,)


def _asked(supplied: Sequence[Any], own: Options | None, device: Any) -> Hashable:
    """What a call asks for, beside its arrays. A plain call has only their signature as its key."""
    if not supplied and device is None and own is None:
        return None
    return len(supplied), str(device), own.key if own else None
