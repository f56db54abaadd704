"""Carrying the last few slices of a tensor from step to step, in place of reading them back (array contraction)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.loops.statements import (
    Setting,
    apply,
    assignment,
    constant,
    distance,
    mapped,
    size,
    stacks,
    structure,
    zero,
)
from tcjit.lang.affine import extremes_of
from tcjit.lang.check.promotion import convert
from tcjit.lang.loops import Item, Nest, declare, index, nested, sliced_dims, value_of
from tcjit.lang.program import Expr, Index, Pad, Read, Statement, indices_in, reads_in, rewritten, substituted
from tcjit.lang.sizes import Range, Size
from tcjit.support.graph import walk

_LONGEST_LAG = 8
_ONE = "carried.slice"  # the index of a dimension of length 1, at which a read past the tensor's ends is out of range


def carried(items: Sequence[Item], setting: Setting) -> Iterator[Item]:
    for item in items:
        if isinstance(item, Nest):
            body = Nest(item.loop, tuple(carried(item.body, setting))).statements
            for name in stacks(body, item.loop):
                window = _Window(body, *stacks(body, item.loop)[name], setting)
                first, body = window.rewritten() if window.lags else ([], body)
                yield from first
            item = Nest(item.loop, nested(body, depth=body[0].loops.index(item.loop) + 1))
        yield item


class _Window:
    """The slices that a step reads back. Each has a tensor, whose last dimension stands for those that are sliced."""

    def __init__(self, body: list[Statement], write: Statement, dim: int, setting: Setting) -> None:
        assert write.scatter
        self.body, self.write, self.dim, self.setting = body, write, dim, setting
        self.loop, self.place, self.stack = write.loops[-1], write.scatter.operands, setting.tensors[write.target]
        self.kept = [at for at in range(len(self.place)) if at not in sliced_dims(write)]
        self.box = tuple(self.stack.box[at] for at in self.kept)
        is_whole = all(map(setting.same, self.box, (write.ranges[each] for each in write.indices)))
        self.lags = [
            lag for each in body for read in each.reads if (lag := self._lag(read, each)) is not None and is_whole
        ]

    def _lag(self, read: Read, reader: Statement) -> int | None:
        """How many steps ago its slice was written."""
        if read.tensor != self.stack.name:
            return None
        gaps = {at: distance(self.place[at], read.operands[at]) for at in sliced_dims(self.write)}
        if (gap := gaps.pop(self.dim)) is None or any(each != 0 for each in gaps.values()):
            return None
        lag = -gap if self.loop.is_reversed else gap
        return lag if (self.body.index(reader) <= self.body.index(self.write)) <= lag <= _LONGEST_LAG else None

    def _common_fill(self) -> Expr | None:
        """If every earlier slice is read inside `pad` with one fill, the carried ones can start as that."""
        fills, written = {}, {each.target for each in self.body}
        for reader in self.body:
            pads = {node.read: node for node in walk([*reader.roots, *reader.ends]) if isinstance(node, Pad)}
            for read in (each for each in reader.reads if self._lag(each, reader)):
                if read not in pads:
                    return None
                fill, own = pads[read].operands[1], zip(self.kept, self.write.indices, strict=True)
                names = {each.name: index(name) for at, name in own if isinstance(each := read.operands[at], Index)}
                sources = {each.tensor for each in reads_in([fill])}
                is_fixed = names.keys() >= set(indices_in([fill])) and written.isdisjoint(sources)
                is_exact = fill.dtype is self.stack.dtype or constant(fill) == 0
                if not (is_fixed and is_exact and self._covers(read, reader, fill)):
                    return None
                fills[structure(fill := substituted(fill, names))] = fill
        return next(iter(fills.values())) if len(fills) == 1 else None

    def _covers(self, read: Read, reader: Statement, fill: Expr) -> bool:
        """Whether a fill that has indices is evaluated at just the points that the carried slice has."""
        own = [(each, self.stack.box[at]) for at in self.kept if isinstance(each := read.operands[at], Index)]
        return not reads_in([fill]) or all(self.setting.same(reader.ranges[each.name], dim) for each, dim in own)

    def rewritten(self) -> tuple[list[Statement], list[Statement]]:
        """The statements before the loop, and its body."""
        write, fill, indices = self.write, self._common_fill(), (*self.write.indices, _ONE)
        one = replace(self.stack, box=(*self.box, Range(Size.of(0), Size.of(1))))
        slices = [declare(self.setting.tensors, one, f"back{lag}") for lag in range(max(self.lags) + 1)]

        def redirected(reader: Statement) -> Statement:
            def rule(node: Expr) -> Expr:
                if not isinstance(node, Read) or (lag := self._lag(node, reader)) is None:
                    return node
                last = self._last_subscript(node.operands[self.dim], reader) if lag and not fill else size(0)
                return replace(node, tensor=slices[lag].name, operands=(*(node.operands[at] for at in self.kept), last))

            is_reader = any(self._lag(read, reader) is not None for read in reader.reads)
            return mapped(reader, lambda root: rewritten(root, rule)) if is_reader else reader

        first = [
            assignment(write, each, indices, self._before_the_loop(lag, fill), write.loops[:-1])
            for lag, each in enumerate(slices[1:], start=1)
        ]
        values = [write.value, *(value_of(each, list(map(index, indices)), write) for each in slices)]
        newest, *older = (
            assignment(write, x, indices, value, write.loops) for x, value in zip(slices, values, strict=False)
        )
        body = list(map(redirected, self.body))
        body.insert(self.body.index(write) + 1, newest)
        return first, body + older[::-1]

    def _last_subscript(self, subscript: Expr, reader: Statement) -> Expr:
        valid = self.stack.box[self.dim]
        if self.setting.lengths.stays_within(subscript, reader.ranges, valid):
            return size(0)
        inside = apply("and", apply("ge", subscript, size(valid.lo)), apply("lt", subscript, size(valid.hi)))
        return apply("select", inside, size(0), size(1))

    def _before_the_loop(self, lag: int, fill: Expr | None) -> Expr:
        loop, dtype, valid = self.loop, self.stack.dtype, self.stack.box[self.dim]
        step = (
            apply("add", loop.bounds[1], size(lag - 1)) if loop.is_reversed else apply("sub", loop.bounds[0], size(lag))
        )
        place = tuple(substituted(each, {loop.index: step}) for each in self.place)
        fill, ends = convert(fill or zero(dtype), dtype.computed_as), extremes_of(place[self.dim], self.write.ranges)
        if ends and any(map(self.setting.lengths.holds, (valid.lo - 1 - ends[1], ends[0] - valid.hi))):
            return fill
        read = Read(dtype, place, self.stack.name, self.write.span, is_padded=True)
        return Pad(fill.dtype, (convert(read, fill.dtype), fill), read)
