"""The elements that an access touches while some variables run through their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from tcjit.codegen import algebra as al
from tcjit.codegen.expr import INDEX, WIDEST_ACCESS_BYTES, Buffer, Expr, Load, Var

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Dim:
    """`size` elements that lie `stride` apart, of which the access uses the one at `coordinate`.

    A variable that moves the access irregularly is a dimension of its own, with no stride.
    """

    stride: int | None
    size: int
    coordinate: Expr
    variables: tuple[Var, ...]


@dataclass(frozen=True)
class Footprint:
    """A box that holds exactly what is touched, so that loading all of it is safe. The smallest stride is first."""

    buffer: Buffer
    base: Expr
    dims: tuple[Dim, ...]

    @property
    def sizes(self) -> list[int]:
        return [dim.size for dim in self.dims]

    @property
    def run(self) -> int:
        """How many neighbouring elements each row of the box has."""
        return self.dims[0].size if self.dims and self.dims[0].stride == 1 else 1

    @property
    def aligned_lanes(self) -> int:
        """The widest access that is aligned at the start of every row."""
        strides = (dim.stride or 0 for dim in self.dims[self.run > 1 :])
        return gcd(widest_lanes(self.buffer), self.base.multiple, *strides)

    @property
    def _stretches(self) -> tuple[int, int]:
        """The length of each contiguous stretch, and how many there are."""
        run, rest = 1, 1
        for dim in self.dims:
            run, rest = (run * dim.size, rest) if dim.stride == run else (run, rest * dim.size)
        return run, rest

    @property
    def traffic_bytes(self) -> int:
        run, rest = self._stretches
        nbytes = run * self.buffer.dtype.itemsize
        straddles = self.base.multiple * self.buffer.dtype.itemsize % SECTOR_BYTES != 0 and run > 1
        return rest * (max(nbytes, SECTOR_BYTES) + straddles * SECTOR_BYTES // 2)

    @property
    def ragged_rows(self) -> int:
        """How many separate stretches of memory the box has, if they start or end in the middle of a sector."""
        run, rest = self._stretches
        steps = [self.base.multiple, run, *(dim.stride or 0 for dim in self.dims if (dim.stride or 0) > run)]
        return rest if gcd(*steps) * self.buffer.dtype.itemsize % SECTOR_BYTES else 0

    @property
    def size(self) -> int:
        return prod(self.sizes)

    def at(self, coordinates: Sequence[Expr]) -> Load:
        pairs = list(zip(self.dims, coordinates, strict=True))
        base = al.substitute(self.base, {dim.variables[0]: at for dim, at in pairs if dim.stride is None})
        return al.load(self.buffer, al.linear([(base, 1), *((at, dim.stride or 0) for dim, at in reversed(pairs))]))


def widest_lanes(buffer: Buffer) -> int:
    return max(min(buffer.alignment_bytes, WIDEST_ACCESS_BYTES) // buffer.dtype.itemsize, 1)


def split_offset(offset: Expr) -> dict[Var, int]:
    """The factor of each variable that appears in an index expression on its own."""
    parts = al.terms_of(offset)[0] if offset.dtype is INDEX else {}
    return {part: factor for part, factor in parts.items() if isinstance(part, Var)}


def irregular_variables(offset: Expr) -> set[Var]:
    return al.variables(part for part in al.terms_of(offset)[0] if not isinstance(part, Var))


def footprint(access: Load, moving: Sequence[Var], join_rows: bool) -> Footprint:
    """Variables whose steps overlap share a dimension, as `h` and `p` do in `x(h + p)`.

    With `join_rows`, so do those whose steps only touch.
    """
    irregular = irregular_variables(access.offset)
    strides = {var: stride for var, stride in split_offset(access.offset).items() if var in moving}
    regular = sorted((var for var in strides if var not in irregular), key=lambda var: abs(strides[var]))
    base, dims = access.offset, list[Dim]()
    for var in regular:
        stride = abs(strides[var])
        forwards = var if strides[var] > 0 else al.sub(var.hi, var)
        base = al.linear([(base, 1), (forwards, -stride)])
        for at, dim in enumerate(dims):
            step, apart = divmod(stride, dim.stride or 1)
            if not apart and step < dim.size + join_rows:
                coordinate = al.linear([(forwards, step), (dim.coordinate, 1)])
                dims[at] = Dim(dim.stride, dim.size + step * var.hi, coordinate, (*dim.variables, var))
                break
        else:
            dims.append(Dim(stride, var.extent, forwards, (var,)))
    dims += [Dim(None, var.extent, var, (var,)) for var in reversed(moving) if var in irregular and var.extent > 1]
    return Footprint(access.buffer, base, tuple(dims))
