"""Giving a program its sizes, and the checks that need them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from tcjit.errors import ArgumentError, IndexOutOfRange, ShapeError
from tcjit.lang import numerics
from tcjit.lang import program as lang
from tcjit.lang.buckets import Bucket, Dynamic
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.program import Expr, Program, Statement, indices_in, reads_in, unguarded_reads
from tcjit.lang.sizes import LONGEST, FixedSizes, Size
from tcjit.support.forking import cached_property
from tcjit.support.graph import fold, walk

Shape = tuple[int, ...]

_MAX_POINTS_TRIED = 1 << 16


@dataclass(frozen=True, eq=False)
class Bound:
    """A program at particular sizes. Its kernels are to serve all the sizes in `bucket`."""

    program: Program
    sizes: Mapping[str, int]
    bucket: Bucket = field(default_factory=Bucket)
    forward: "Bound | None" = None  # what it is the derived gradient of

    @cached_property
    def fixed_sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes.items() if name not in self.bucket.varying}

    @cached_property
    def key(self) -> Hashable:
        """The same throughout a bucket."""
        return tuple(self.fixed_sizes.items()), tuple(self.bucket.ranges.items())

    @cached_property
    def _boxes(self) -> dict[str, tuple[range, ...]]:
        tensors = self.program.tensors
        return {name: tuple(dim.evaluate(self.sizes) for dim in tensor.box) for name, tensor in tensors.items()}

    def box(self, tensor: str) -> tuple[range, ...]:
        return self._boxes[tensor]

    def shape(self, tensor: str) -> Shape:
        return tuple(map(len, self.box(tensor)))

    def dtype(self, tensor: str) -> DType:
        return self.program.tensors[tensor].dtype

    def array_type(self, tensor: str) -> tuple[Shape, DType]:
        """As a caller sees it: `shape` and `dtype` give a complex tensor's parts."""
        shape, dtype = self.shape(tensor), self.dtype(tensor)
        return (shape[:-1], dtype.as_complex) if tensor in self.program.pairs else (shape, dtype)

    def nbytes(self, tensor: str) -> int:
        return prod(self.shape(tensor)) * self.dtype(tensor).itemsize

    def describe(self, tensor: str) -> str:
        """Its type and shape. An input has the range of each size that varies, as in float32[513..1024,64]."""

        def span(size: Size) -> str:
            if tensor not in self.program.inputs or not self.bucket.moves(size):
                return str(size.evaluate(self.sizes))
            size, ranges = size.substitute(self.bucket.varying), self.bucket.ranges
            ends = ({**self.sizes, **{name: each[end] for name, each in ranges.items()}} for end in (0, -1))
            return "..".join(str(size.evaluate(sizes)) for sizes in ends)

        if tensor in self.program.scalar_sizes:
            return f"{self.dtype(tensor)}={span(Size.of(tensor))}"
        written = self.program.as_written(tensor)
        return f"{written.dtype}[{','.join(span(dim.length) for dim in written.box)}]"

    def ranges(self, statement: Statement) -> dict[str, range]:
        return {index: found.evaluate(self.sizes) for index, found in statement.ranges.items()}

    def points(self, statement: Statement) -> int:
        return prod(map(len, self.ranges(statement).values()))

    def constant(self, node: lang.Literal | lang.SizeValue) -> Array:
        if isinstance(node, lang.Literal):
            return np.array(node.value, node.dtype.numpy)
        value = node.size.evaluate(self.sizes)
        return np.array(value, np.int64 if DType.INT64.wrap(value) == value else np.float64)

    def subscript_values(self, subscript: Expr, points: Mapping[str, Array], data: int = 0) -> Array:
        """A subscript at every combination of the points of its indices, if any tensor that it reads holds `data`."""
        names = indices_in([subscript])
        grid = dict(zip(names, np.ix_(*(points[name] for name in names)), strict=True))

        def visit(node: Expr, operands: list[Array]) -> Array:
            if isinstance(node, lang.Literal | lang.SizeValue):
                return self.constant(node)
            if isinstance(node, lang.Index):
                return grid[node.name]
            if isinstance(node, lang.Read):
                return numerics.cast(np.array(data), node.dtype)
            if isinstance(node, lang.Pad):
                return operands[0]
            assert isinstance(node, lang.Apply)
            return numerics.apply(node.op, operands, node.dtype)

        return fold(subscript, visit)


def bind(
    program: Program, shapes: Sequence[Shape], scalars: Sequence[int] = (), dynamic: Dynamic | None = None
) -> Bound:
    """Raises unless inputs of these shapes, and these values of its `scalar_sizes`, fit the program."""
    sizes = _read_sizes(program, shapes, dict(zip(program.scalar_sizes, scalars, strict=True)))
    bound = Bound(program, FixedSizes(sizes), dynamic.bucket(sizes) if dynamic else Bucket())
    for rule in program.rules:
        rule.enforce(bound.sizes)
    for statement in program.statements:
        ranges = bound.ranges(statement)
        for index, found in ranges.items():
            if found.stop - found.start > LONGEST or max(-found.start, found.stop) > 2**62:
                message = f"'{index}' would run over {found.start}:{found.stop}, and the limit is {LONGEST} values"
                raise statement.span.error(message, "split it into two indices", ShapeError)
        if all(ranges.values()):
            _check_sizes_fit(bound, statement)
        if all(ranges.values()) and not statement.bounds and not any(loop.is_dependent for loop in statement.loops):
            _check_reads(bound, statement, ranges)
    return bound


def require_rank(program: Program, name: str, shape: Shape) -> None:
    if len(shape) != len((tensor := program.as_written(name)).box):
        message = f"expected rank {len(tensor.box)} for '{name}', but got shape {shape}"
        raise program.declarations[name].error(message, f"pass {tensor}", ArgumentError)


def _read_sizes(program: Program, shapes: Sequence[Shape], scalars: Mapping[str, int]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    for name, shape in zip(program.inputs, shapes, strict=True):
        tensor, span = program.as_written(name), program.declarations[name]
        require_rank(program, name, shape)
        for dim, (length, declared) in enumerate(zip(shape, tensor.box, strict=True)):
            place, size = f"dimension {dim} of '{name}'", str(declared.hi)
            if length > LONGEST:
                message = f"{place} has length {length}, and the limit is {LONGEST}"
                raise span.error(message, "reshape it into two dimensions", ShapeError)
            if declared.hi.constant not in (None, length):
                raise span.error(f"{place} must have length {size}, but has {length}", f"pass {tensor}", ShapeError)
            if declared.hi.name and sizes.setdefault(size, length) != length:
                message = f"size {size} is {sizes[size]} in {origins[size]}, but {length} in {place}"
                raise span.error(message, "pass equal lengths, or give the two sizes different names", ShapeError)
            origins.setdefault(size, place)
    sizes |= scalars
    for name, shape in zip(program.inputs, shapes, strict=True):
        for dim, (length, declared) in enumerate(zip(shape, program.as_written(name).box, strict=True)):
            if (wanted := declared.hi.evaluate(sizes)) != length:
                message = f"dimension {dim} of '{name}' must have length {declared.hi} = {wanted}, but has {length}"
                raise program.declarations[name].error(message, f"pass {program.as_written(name)}", ShapeError)
    return sizes


def _check_sizes_fit(bound: Bound, statement: Statement) -> None:
    """Only a conversion to a float can take a value beyond 64 bits."""
    for node in walk([*statement.roots, *statement.ends]):
        sizes = [each for each in node.operands if isinstance(each, lang.SizeValue)]
        if not node.dtype.is_float and any(bound.constant(each).dtype.kind == "f" for each in sizes):
            message = "arithmetic on sizes goes beyond 64 bits here"
            raise statement.span.error(message, "compute it in double", ShapeError)


def _check_reads(bound: Bound, statement: Statement, ranges: Mapping[str, range]) -> None:
    """Looks for a point where an unguarded access is out of range. What this misses is caught while running."""
    for read in unguarded_reads([statement.value, statement.scatter] if statement.scatter else [statement.value]):
        is_write = read is statement.scatter
        for subscript, valid in zip(read.operands, bound.box(read.tensor), strict=True):
            if is_write and not valid:  # no kernel is made for an empty tensor, so none could report this
                message = f"'{read.tensor}' has no elements, so '{statement.span.text}' writes out of range"
                raise read.span.error(message, "give it a length above 0", IndexOutOfRange)
            if reads_in([subscript]):
                continue
            used = {index: ranges[index] for index in indices_in([subscript])}
            everywhere = bool(subscript.operands) and prod(map(len, used.values())) <= _MAX_POINTS_TRIED
            points = {
                index: np.arange(r.start, r.stop) if everywhere else np.array([r[0], r[-1]])
                for index, r in used.items()
            }
            values = bound.subscript_values(subscript, points)
            for extreme in (int(values.min()), int(values.max())):
                if extreme not in valid:
                    raise read.span.error(
                        f"this {'write' if is_write else 'read'} is out of range:"
                        f" a subscript reaches {extreme}, outside {valid.start}:{valid.stop}",
                        "narrow the range with 'where', or "
                        + ("lengthen the target" if is_write else "guard the read with '?:' or pad"),
                        ShapeError,
                    )
