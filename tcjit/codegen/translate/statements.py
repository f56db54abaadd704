"""A program's statements as definitions: reductions, partial writes, positions and scatters."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Checked, Expr, Var
from tcjit.codegen.ir.stage import label
from tcjit.codegen.ir.summation import BLOCK_TERMS
from tcjit.codegen.translate.definitions import Definition, widened
from tcjit.codegen.translate.domains import Domain, on_bools, with_narrow_hulls
from tcjit.codegen.translate.expressions import Terms
from tcjit.codegen.translate.inversion import inverted
from tcjit.codegen.translate.ranking import Ranking
from tcjit.codegen.translate.selections import Selection
from tcjit.codegen.translate.sizes import Lengths
from tcjit.codegen.translate.stretches import Stretch
from tcjit.lang import program as lang
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer, Start
from tcjit.lang.sizes import Range


class Translator(Terms):
    """Takes a program's stretches one by one."""

    def __init__(self, lengths: Lengths, scalars: frozenset[str], copies_halos: bool) -> None:
        super().__init__(lengths, scalars, copies_halos)
        self.numbers = {statement: number for number, statement in enumerate(self.program.statements)}

    def to_definitions(self, stretch: Stretch) -> list[Definition]:
        """The last write of a tensor has its name in the stretch, and the earlier ones add `.1`, `.2` and so on."""
        self.stretch, self.definitions = stretch, []
        self.current = {name: name for name in self.program.tensors if name not in stretch.names} | {**stretch.contents}
        self.writes: dict[str, int] = {}
        self.rankings: dict[Hashable, Ranking] = {}
        self.last_write = {statement.target: statement for statement in stretch.statements}
        for statement in stretch.statements:
            self._translate(self.numbers[statement], statement)
        return self.definitions

    def _translate(self, number: int, statement: lang.Statement) -> None:
        target = statement.target
        self.writes[target] = self.writes.get(target, 0) + 1
        is_last = statement is self.last_write[target]
        name = self.stretch.names[target] + ("" if is_last else f".{self.writes[target]}")
        self.enter(statement.loops)
        statement = with_narrow_hulls(statement, self)
        bounding = {self.current[read.tensor] for read in lang.reads_in(statement.ends)}
        if bounding:  # a loop's bounds have to be known before it starts
            self.definitions = [replace(x, is_stored=True) if x.tensor in bounding else x for x in self.definitions]
        ranges = {index: each for index, each in statement.ranges.items() if index not in statement.loop_indices}
        axes = {index: al.counter(f"{index}@{number}", self.lengths.length(each)) for index, each in ranges.items()}
        blank = Definition(name, tuple(axes[index] for index in statement.indices), al.ZERO, frozenset([number]))
        made = self._scatter(statement, blank, axes) if statement.scatter else self._assign(statement, blank, axes)
        is_result = is_last and target in self.stretch.kept
        self.definitions += [replace(each, is_result=is_result and each.written == name) for each in made]
        self.current[target] = name

    def _assign(self, statement: lang.Statement, blank: Definition, axes: Mapping[str, Var]) -> list[Definition]:
        tensor, reducer, made = self.program.tensors[statement.target], statement.reducer, list[Definition]()
        covered = [statement.ranges[index] for index in statement.indices]
        value = al.const(-1) if statement.gives_position else _identity(reducer, tensor.dtype)
        shifts = [self.lengths.value(own.lo - dim.lo) for own, dim in zip(covered, tensor.box, strict=True)]
        place = list(map(al.add, blank.axes, shifts))
        if statement.bounds and not reducer and statement.target in self.current:
            value = al.cast(al.element(self.current[statement.target], tensor.dtype, place), value.dtype)
        if all(axis.extent for axis in axes.values()):
            [term], domain = self.expressions(statement, [statement.value], axes), Domain(statement, self, axes)
            if statement.gives_position or statement.rank:
                selection = Selection(statement, blank, axes, domain, self.rankings)
                value = selection.value(term, self.lengths.value(statement.ranges[statement.reduced[0]].lo))
                made = selection.made
            else:
                value = domain.reduce(reducer, statement.reduced, term, None if reducer else value)
        if reducer and (earlier := self._earlier(statement, place)):
            value = _combine(reducer, al.cast(earlier, value.dtype), value)
        part = replace(blank, value=al.cast(value, tensor.dtype))
        if all(map(self._same, covered, tensor.box)):
            return [*made, part]
        if statement.target in self.stretch.in_place:
            return made + self._update(statement, part, place)
        overlaid = _overlay(self._unwritten(statement, part), part, place)
        assert overlaid
        return made + overlaid

    def _same(self, first: Range, second: Range) -> bool:
        if self.lengths.length(second) is al.ZERO:
            return True
        return self.lengths.equal(first.lo, second.lo) and self.lengths.equal(first.hi, second.hi)

    def _earlier(self, statement: lang.Statement, place: Sequence[Expr]) -> Expr | None:
        """What a reduction continues from, unless that is its identity."""
        if statement.start is Start.IDENTITY or statement.target not in self.current:
            return None
        return al.element(self.current[statement.target], self.program.tensors[statement.target].dtype, place)

    def _whole_axes(self, statement: lang.Statement, blank: Definition) -> tuple[Var, ...]:
        [number], shape = blank.statements, self.lengths.shape(statement.target)
        if not statement.scatter:
            return tuple(al.counter(f"{axis.name}whole", n) for axis, n in zip(blank.axes, shape, strict=True))
        labels = [label(getattr(each, "name", "slot")) for each in statement.scatter.operands]
        return tuple(al.counter(f"{labels[dim]}@{number}whole{dim}", length) for dim, length in enumerate(shape))

    def _unwritten(self, statement: lang.Statement, blank: Definition) -> Definition:
        """The whole tensor, as an assignment to some of it finds it."""
        axes, dtype = self._whole_axes(statement, blank), self.program.tensors[statement.target].dtype
        earlier = self.current.get(statement.target)
        value = al.element(earlier, dtype, axes) if earlier else al.cast(_identity(None, dtype), dtype)
        return replace(blank, axes=axes, value=value)

    def _update(self, statement: lang.Statement, part: Definition, place: Sequence[Expr]) -> list[Definition]:
        """The same as a scatter, which touches nothing else."""
        whole, name = replace(self._unwritten(statement, part), is_stored=True), f"{part.tensor}.part"
        if al.ZERO in part.shape:
            return [whole]
        update = al.scatter(whole.tensor, Reducer.ANY, [al.element(name, part.value.dtype, part.axes), al.TRUE, *place])
        return [replace(part, tensor=name), whole, replace(part, tensor=f"{part.tensor}.scatter", value=update)]

    def _scatter(self, statement: lang.Statement, blank: Definition, axes: Mapping[str, Var]) -> list[Definition]:
        """Fills the target and then updates it. If that takes a wider type, the target is a copy at the end.

        Atomics need 32 bits. They cannot sum in blocks, so an element that takes many terms sums them in 64.
        """
        element, reducer = statement.scatter, statement.reducer
        assert element and reducer
        dtype, shape = element.dtype, self.lengths.shape(element.tensor)
        atomic = dtype.computed_as if dtype.is_float or dtype.bits >= 32 else DType.INT32
        wide = dtype if reducer is Reducer.ANY else atomic
        placing = [axes[index] for index in statement.placing]
        is_crowded = not statement.bounds and al.points(placing) > BLOCK_TERMS * prod(length.hi for length in shape)
        if wide is DType.FLOAT32 and reducer is Reducer.SUM and is_crowded:
            wide = DType.FLOAT64
        whole = self._whole_axes(statement, blank)
        start = al.cast(self._earlier(statement, whole) or _identity(reducer, dtype), wide)
        made = [Definition(blank.tensor if wide is dtype else widened(blank.tensor), whole, start, blank.statements)]
        if all(axis.extent for axis in axes.values()):
            term, *subscripts = self.expressions(statement, statement.roots, axes)
            (ok, place), domain = self.locate(statement, element, subscripts), Domain(statement, self, axes)
            summed = [index for index in statement.reduced if index not in statement.placing]
            if statement.bounds:  # only a point that exists is at fault
                term = al.cast(domain.reduce(reducer, summed, self.checked(statement, element, term, ok)), wide)
                # The term now has these checks, under its masks.
                carried = {node for node in al.nodes_of(ok) if isinstance(node, Checked)}
                ok, *place = al.rewrite([ok, *place], lambda old, new: new.operands[0] if old in carried else new)
            else:
                term = self.checked(statement, element, al.cast(domain.reduce(reducer, summed, term), wide), ok)
            ok, is_new = al.both(domain.mask(statement.placing), ok), element.tensor not in self.stretch.in_place
            part = replace(blank, axes=tuple(placing), value=term)
            if ok is al.TRUE and is_new and (reducer is Reducer.ANY or _is_slice(place)):
                if reducer is Reducer.ANY:
                    before = self._unwritten(statement, part)
                else:
                    before = replace(blank, axes=whole, value=al.cast(start, dtype))
                if whole_write := _overlay(before, part, place, reducer):
                    return whole_write
            made[0] = replace(made[0], is_stored=True)
            update = al.scatter(
                made[0].tensor, on_bools(reducer) if dtype is DType.BOOL else reducer, [term, ok, *place]
            )
            made.append(Definition(f"{blank.tensor}.scatter", tuple(placing), update, blank.statements))
        if wide is not dtype:
            made.append(replace(blank, axes=whole, value=al.cast(al.element(made[0].tensor, wide, whole), dtype)))
        return made


def _overlay(
    whole: Definition, part: Definition, place: Sequence[Expr], reducer: Reducer = Reducer.ANY
) -> list[Definition] | None:
    """`whole` after `part` is written or combined at `place`, if each element can tell which point that was."""
    if al.ZERO in part.shape:
        return [whole]
    if not (found := inverted(place, part.axes, whole.axes)):
        return None
    part = replace(part, tensor=f"{part.tensor}.part")
    written: Expr = al.element(part.tensor, part.value.dtype, found.point)
    if reducer is not Reducer.ANY:
        written = al.cast(_combine(reducer, al.cast(whole.value, written.dtype), written), whole.value.dtype)
    return [part, replace(whole, value=al.select(found.exists, written, whole.value))]


def _is_slice(place: Sequence[Expr]) -> bool:
    """As in `y(n, 0)`: some subscript is fixed, and each of the others runs along one axis."""
    strides = [list(al.terms_of(each)[0].values()) for each in place]
    return [] in strides and all(each in ([], [1]) for each in strides)


def _identity(reducer: Reducer | None, dtype: DType) -> Expr:
    return al.const(reducer.identity(dtype) if reducer else 0, dtype.computed_as)


def _combine(reducer: Reducer, earlier: Expr, value: Expr) -> Expr:
    if value.dtype is DType.BOOL:
        wide = al.op(reducer.value, al.cast(earlier, DType.INT32), al.cast(value, DType.INT32))
        return al.cast(wide, DType.BOOL)
    return al.op(reducer.value, earlier, value)
