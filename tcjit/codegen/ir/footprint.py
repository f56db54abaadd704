"""The elements that an access touches while some variables run through their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, WIDEST_ACCESS_BYTES, Buffer, Confined, Const, Expr, Load, Op, Padded, Var
from tcjit.support.forking import cached_property
from tcjit.support.integers import round_up
from tcjit.support.memo import remembered

SECTOR_BYTES = 32


@dataclass(frozen=True)
class IndirectDim:
    """A subscript that is not added straight into the offset: it is confined, or its stride is dynamic, or both."""

    start: Expr
    length: Expr | None  # to which it is confined
    scale: Expr | None
    factor: int
    fill: Expr | None = None

    def offset(self, position: Expr, lanes: int = 1) -> Expr:
        safe = position if self.length is None else al.confine(position, al.sub(self.length, lanes - 1), self.fill)
        return al.scale(safe if self.scale is None else al.op("mul", safe, self.scale), self.factor)


@dataclass(frozen=True)
class Dim:
    """`size` elements that lie `stride` apart, of which the access uses the one at `coordinate`.

    A variable that moves the access irregularly is a dimension of its own, with no stride.
    """

    stride: int | None
    size: int
    coordinate: Expr
    variables: tuple[Var, ...]
    window: int | None = None  # the one that it moves, by `step` for each element
    step: int = 0


@dataclass(frozen=True)
class Footprint:
    """A box that holds all that is touched, and is safe to load whole. The smallest stride is first."""

    buffer: Buffer
    base: Expr
    dims: tuple[Dim, ...]
    windows: tuple[IndirectDim, ...] = ()

    @property
    def sizes(self) -> list[int]:
        return [dim.size for dim in self.dims]

    @property
    def run(self) -> int:
        """How many neighbouring elements each row of the box has."""
        return self.dims[0].size if self.dims and self.dims[0].stride == 1 else 1

    @cached_property
    def aligned_lanes(self) -> int:
        """The widest access that is aligned at the start of every row, and is inside or outside a window whole."""
        strides = [dim.stride or 0 for dim in self.dims[self.run > 1 :]]
        for at, window in enumerate(self.windows):
            length = window.length if at == self._run_window else None
            strides += [window.start.multiple, length.multiple] if length else [window.factor]
        return gcd(widest_lanes(self.buffer), self.base.multiple, *strides)

    @property
    def _run_window(self) -> int | None:
        return self.dims[0].window if self.run > 1 else None

    @property
    def widened(self) -> "Footprint":
        """With the halo of a confined row rounded out to whole accesses, which is safe only because it is confined."""
        if (at := self._run_window) is None:
            return self

        def starting(start: Expr) -> "Footprint":
            windows = (replace(each, start=start) if n == at else each for n, each in enumerate(self.windows))
            return replace(self, windows=tuple(windows))

        start, row = self.windows[at].start, self.dims[0]
        constant = al.terms_of(start)[1]
        lanes = min(starting(al.sub(start, constant)).aligned_lanes, 1 << row.size.bit_length() - 1)
        lead = constant % lanes
        row = replace(row, size=round_up(lead + row.size, lanes), coordinate=al.add(row.coordinate, lead))
        return replace(starting(al.sub(start, lead)), dims=(row, *self.dims[1:]))

    @property
    def _stretches(self) -> tuple[int, int]:
        """The length of each contiguous stretch, and how many there are."""
        run, rest = 1, 1
        for dim in self.dims:
            run, rest = (run * dim.size, rest) if dim.stride == run else (run, rest * dim.size)
        return run, rest

    @cached_property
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

    def at(self, coordinates: Sequence[Expr], lanes: int = 1) -> Load:
        """The first of `lanes` neighbouring elements."""
        pairs = list(zip(self.dims, coordinates, strict=True))
        irregular = {dim.variables[0]: at for dim, at in pairs if not dim.step}

        def moved(start: Expr, window: int | None) -> Expr:
            steps = ((at, dim.step) for dim, at in reversed(pairs) if dim.window == window)
            return al.linear([(al.substitute(start, irregular), 1), *steps])

        parts = [
            window.offset(moved(window.start, at), lanes if at == self._run_window else 1)
            for at, window in enumerate(self.windows)
        ]
        return al.load(self.buffer, al.add(moved(self.base, None), *parts))


def widest_lanes(buffer: Buffer) -> int:
    return max(min(buffer.alignment_bytes, WIDEST_ACCESS_BYTES) // buffer.dtype.itemsize, 1)


def split_offset(offset: Expr) -> dict[Var, int]:
    """The factor of each variable that appears in an index expression on its own."""
    parts = al.terms_of(offset)[0] if offset.dtype is INDEX else {}
    return {part: factor for part, factor in parts.items() if isinstance(part, Var)}


def irregular_variables(offset: Expr) -> set[Var]:
    return al.variables(part for part in al.terms_of(offset)[0] if not isinstance(part, Var))


@remembered
def packed_along(offset: Expr) -> Mapping[Var, Op]:
    """The variables that it has only in a quotient such as `k / 2`, whose neighbouring points share an element."""
    parts = al.terms_of(offset)[0]
    quotients = (each for each in parts if isinstance(each, Op) and each.name == "div")
    return {
        var: each
        for each in quotients
        if isinstance(var := each.operands[0], Var)
        and isinstance(each.operands[1], Const)
        and var not in al.variables(other for other in parts if other is not each)
    }


@remembered
def unconfined(offset: Expr) -> Expr:
    """The offset wherever every subscript is in range."""
    return al.rewrite([offset], lambda _, node: node.position if isinstance(node, Confined) else node)[0]


def footprint(access: Load, moving: Sequence[Var], join_rows: bool) -> Footprint:
    """Variables whose steps overlap share a dimension, as `h` and `p` do in `x(h + p)`.

    With `join_rows`, so do those whose steps only touch.
    """
    used = al.variables([access.offset])
    return _footprint(access, tuple(var for var in moving if var in used), join_rows)


def packed_footprint(access: Load, moving: Sequence[Var]) -> Footprint:
    """With rows joined, and only one element for the points that share it."""
    packed = packed_along(access.offset)
    coarse: dict[Expr, Var] = {packed[x]: al.counter(x.name + "by", packed[x].hi + 1) for x in moving if x in packed}
    if not coarse:
        return footprint(access, moving, join_rows=True)
    box = footprint(al.load(access.buffer, al.substitute(access.offset, coarse)), [*moving, *coarse.values()], True)
    back = {new: old for old, new in coarse.items()}
    return replace(box, dims=tuple(replace(dim, coordinate=al.substitute(dim.coordinate, back)) for dim in box.dims))


@remembered
def _footprint(access: Load, moving: Sequence[Var], join_rows: bool) -> Footprint:
    base, windows = access.offset, list[IndirectDim]()
    for part, factor in al.terms_of(access.offset)[0].items():
        if (window := _as_window(part, factor, moving)) and split_offset(window.start).keys() & moving:
            base = al.linear([(base, 1), (part, -factor)])
            if factor < 0 and window.length and not window.scale:  # a reversed view: count from the other end
                last = al.sub(window.length, 1)
                base = al.linear([(base, 1), (last, factor)])
                window = replace(window, start=al.sub(last, window.start), factor=-factor)
            windows.append(window)
    irregular = set().union(*map(irregular_variables, [base, *(window.start for window in windows)]))
    regular = [var for var in moving if var not in irregular]
    base, dims = _split(base, regular, join_rows)
    for at, window in enumerate(windows):
        start, own = _split(window.start, regular, join_rows)
        windows[at] = replace(window, start=start)
        dims += [replace(dim, stride=None if window.scale else dim.step * window.factor, window=at) for dim in own]
    dims.sort(key=lambda dim: (dim.stride is None, dim.stride or 0))
    dims += [Dim(None, var.extent, var, (var,)) for var in reversed(moving) if var in irregular and var.extent > 1]
    return Footprint(access.buffer, base, tuple(dims), tuple(windows))


def _as_window(part: Expr, factor: int, moving: Sequence[Var]) -> IndirectDim | None:
    position, scale = part, None
    if isinstance(part, Op) and part.name == "mul" and al.variables(part.operands[1:]).isdisjoint(moving):
        position, scale = part.operands
    if isinstance(position, Confined):
        fill = position.fill if isinstance(position, Padded) else None
        return IndirectDim(position.position, position.length, scale, factor, fill)
    return IndirectDim(position, None, scale, factor) if scale else None


def _split(offset: Expr, regular: Sequence[Var], join_rows: bool) -> tuple[Expr, list[Dim]]:
    """The least value of `offset` while the variables run, and the dimensions that they move it along."""
    strides = {var: stride for var, stride in split_offset(offset).items() if var in regular}
    dims: list[Dim] = []
    for var in sorted(strides, key=lambda var: abs(strides[var])):
        stride = abs(strides[var])
        forwards = var if strides[var] > 0 else al.sub(var.hi, var)
        offset = al.linear([(offset, 1), (forwards, -stride)])
        for at, dim in enumerate(dims):
            step, apart = divmod(stride, dim.step)
            if not apart and step < dim.size + join_rows:
                coordinate, size = al.linear([(forwards, step), (dim.coordinate, 1)]), dim.size + step * var.hi
                dims[at] = replace(dim, size=size, coordinate=coordinate, variables=(*dim.variables, var))
                break
        else:
            dims.append(Dim(stride, var.extent, forwards, (var,), step=stride))
    return offset, dims
