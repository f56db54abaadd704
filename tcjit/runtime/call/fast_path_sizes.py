"""Finding a warm call, and making one for sizes that are new but need no compiling, on contiguous arrays."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from math import prod
from typing import Any

from tcjit.codegen.planner.variant import stride_argument
from tcjit.codegen.translate.sizes import size_argument
from tcjit.lang.sizes import LONGEST
from tcjit.runtime.arrays.tensors import mode_probe
from tcjit.runtime.arrays.view import View
from tcjit.runtime.call.fast_path import Repeater, Signature, WarmCall
from tcjit.runtime.call.general import GeneralCall

_MAX_WARM_CALLS = 4096  # that are remembered; dynamic sizes would add one at every call


class WarmCalls:
    """One kernel's warm calls. `asked` is what a call wants beside its arrays, and is None for a plain call."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, WarmCall] = {}  # a plain call's key is its signature
        self._resizers: dict[Hashable, list[_Resizer]] = {}
        self.is_under_mode: Callable[[], Any] = bool  # which matters only once there are calls on tensors

    def clear(self) -> None:
        self.by_key, self._resizers = {}, {}

    def candidates(self, key: Signature, asked: Hashable, arguments: Sequence[Any]) -> Iterator[WarmCall]:
        """The one for this very signature, and then one that is made from a call at other sizes."""
        if repeat := self.by_key.get((key, asked) if asked else key):
            yield repeat
        for resizer in self._resizers.get((_without_sizes(key), asked), ()) if self._resizers else ():
            if repeat := resizer(arguments):
                self._remember(key, asked, repeat)
                yield repeat
                return

    def keep(self, key: Signature, repeater: Repeater, asked: Hashable, call: GeneralCall) -> None:
        if repeater.tensors:
            self.is_under_mode = mode_probe()
        self._remember(key, asked, repeater.same)
        views = (each for each in (*call.inputs, *call.outputs) if isinstance(each, View))
        varies = call.bound.bucket.ranges or call.bound.program.scalar_sizes
        if varies and not call.bound.program.pairs and all(view.is_contiguous and view.size for view in views):
            known = self._resizers.setdefault((_without_sizes(key), asked), [])
            if all(each.executable is not repeater.executable for each in known):
                known.append(_Resizer(call, repeater))

    def _remember(self, key: Signature, asked: Hashable, repeat: WarmCall) -> None:
        if len(self.by_key) > _MAX_WARM_CALLS:
            self.by_key = {}
        self.by_key[(key, asked) if asked else key] = repeat


def _without_sizes(key: Signature) -> Hashable:
    """A signature with a rank in place of each shape and of each set of strides."""
    return tuple([len(each) if isinstance(each, tuple) else each for each in key])


class _Resizer:
    """Repeats the checks of the general path that depend on sizes. If any fails, that path explains why."""

    def __init__(self, call: GeneralCall, repeater: Repeater) -> None:
        bound, program = call.bound, call.bound.program
        self._repeater, self.executable, self._recipe = repeater, repeater.executable, repeater.executable.recipe
        self._names = program.inputs + program.results
        self._itemsizes = [bound.dtype(name).itemsize for name in self._names]
        self._arrays = repeater.arrays
        self._lengths = {name: [dim.length for dim in program.tensors[name].box] for name in self._names}
        self._rules = [rule.excess for rule in program.rules if rule.is_error and bound.bucket.moves(rule.excess)]
        self._dynamic = [(size_argument(name), name) for name in bound.bucket.ranges]
        self._strides = [
            (stride_argument(name, dim), name, dim, layout.strides[dim])
            for name, layout in call.variant.layouts.items()
            for dim in layout.scaled
        ]

        places: dict[str, tuple[int, int | None]] = {
            str(length): (at, dim)
            for at, name in enumerate(program.inputs)
            for dim, length in enumerate(self._lengths[name])
        }
        places |= {name: (program.inputs.index(name), None) for name in program.scalar_sizes}
        allowed = {name: range(size, size + 1) for name, size in bound.fixed_sizes.items()}
        allowed = {**bound.bucket.ranges, **allowed}
        allowed |= {name: range(1, LONGEST + 1) for name in bound.sizes if name not in allowed}
        self._sources = [(name, *places[name], values) for name, values in allowed.items()]

    def __call__(self, arguments: Sequence[Any]) -> WarmCall | None:
        sizes = {}
        for name, at, dim, allowed in self._sources:
            sizes[name] = size = arguments[at] if dim is None else arguments[at].shape[dim]
            if type(size) is not int or size not in allowed:
                return None
        if any(excess.evaluate(sizes) > 0 for excess in self._rules) or not self._recipe.admits(sizes):
            return None
        shapes = {name: tuple([each.evaluate(sizes) for each in lengths]) for name, lengths in self._lengths.items()}
        for at in self._arrays:
            array = arguments[at]
            is_dense = array.flags.c_contiguous if hasattr(array, "flags") else array.is_contiguous()
            if array.shape != shapes[self._names[at]] or not is_dense:
                return None
        launch = {argument: sizes[name] for argument, name in self._dynamic}
        for argument, name, dim, factor in self._strides:
            launch[argument] = prod(shapes[name][dim + 1 :]) // factor

        def nbytes(at: int) -> int:
            return prod(shapes[self._names[at]]) * self._itemsizes[at]

        overlaps = [range(1 - nbytes(out), nbytes(other)) for out, other in self._repeater.pairs]
        spans = list(map(nbytes, self._repeater.tensors))
        return self._repeater.at(sizes, shapes, overlaps, spans, self._recipe.sizing(launch) if launch else None)
