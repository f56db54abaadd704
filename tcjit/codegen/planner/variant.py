"""What selects the code of a call, beside its sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import gcd

from tcjit.codegen.ir.expr import WIDEST_ACCESS_BYTES
from tcjit.codegen.ir.stage import contiguous_strides
from tcjit.codegen.translate.definitions import earlier_contents
from tcjit.codegen.translate.sizes import size_argument
from tcjit.lang.binding import Bound


@dataclass(frozen=True)
class Layout:
    strides: tuple[int, ...]  # in elements
    alignment_bytes: int = WIDEST_ACCESS_BYTES
    scaled: tuple[int, ...] = ()  # the dimensions whose stride is also multiplied by a launch argument


def stride_argument(array: str, dim: int) -> str:
    return f"{array}_stride{dim}@size"


@dataclass(frozen=True)
class Variant:
    """A tensor with no layout is contiguous and aligned."""

    layouts: Mapping[str, Layout] = field(default_factory=dict)
    scalars: frozenset[str] = frozenset()  # inputs that are passed by value
    continued: frozenset[str] = frozenset()  # results that start from the caller's data

    @property
    def key(self) -> tuple[object, ...]:
        return tuple(self.layouts.items()), tuple(sorted(self.scalars)), tuple(sorted(self.continued))

    def arrays(self, bound: Bound) -> dict[str, str]:
        """Those that a call passes, and the tensor that gives each its type and shape."""
        own = {name: name for name in bound.program.inputs + bound.program.results}
        return own | {earlier_contents(name): name for name in sorted(self.continued)}

    def in_bucket(self, bound: Bound) -> tuple["Variant", dict[str, int]]:
        """What stays the same while the dynamic sizes change, and the launch arguments that supply the rest."""
        if not bound.bucket.ranges:
            return self, {}
        layouts, arguments = {}, {size_argument(name): bound.sizes[name] for name in bound.bucket.ranges}
        for array, tensor in self.arrays(bound).items():
            layout = self.layouts.get(array) or Layout(contiguous_strides(bound.shape(tensor)))
            moves = [bound.bucket.moves(dim.length) for dim in bound.program.tensors[tensor].box]
            layouts[array] = general = _generalised(layout, bound.shape(tensor), moves)
            arguments |= {
                stride_argument(array, dim): layout.strides[dim] // general.strides[dim] for dim in general.scaled
            }
        return replace(self, layouts=layouts), arguments


def _generalised(layout: Layout, shape: tuple[int, ...], moves: list[bool]) -> Layout:
    """The strides outside the innermost dynamic dimension change with it. Only their alignment is kept."""
    strides = [stride if moves[dim] or shape[dim] > 1 else 0 for dim, stride in enumerate(layout.strides)]
    inside_out = sorted((dim for dim in reversed(range(len(shape))) if strides[dim]), key=lambda dim: abs(strides[dim]))
    innermost = next((at for at, dim in enumerate(inside_out) if moves[dim]), len(inside_out))
    scaled = inside_out[innermost + 1 :]
    for dim in scaled:
        strides[dim] = gcd(strides[dim], strides[inside_out[innermost]], WIDEST_ACCESS_BYTES)
    return Layout(tuple(strides), layout.alignment_bytes, tuple(sorted(scaled)))
