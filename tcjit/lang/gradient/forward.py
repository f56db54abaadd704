"""A checked program as steps, under names that cannot hide a built-in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tcjit.lang import program as lang
from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.steps import Axes, Step, StepList, unused_name
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Program, Start, Statement
from tcjit.lang.sizes import Range, Signed, Size
from tcjit.support.graph import fold


def as_term(
    root: lang.Expr,
    tensor_name: Callable[[str], str] = str,
    resize: Callable[[Size], Size] = Size.of,
    resolve: Callable[[lang.Expr, Term], Term] = lambda _, term: term,
) -> Term:
    """`resolve` may replace the term of each node."""

    def visit(node: lang.Expr, operands: list[Term]) -> Term:
        match node:
            case lang.Literal():
                return terms.number(node.value, node.dtype)
            case lang.SizeValue():
                return terms.size(resize(node.size))
            case lang.Index():
                return terms.index(node.name)
            case lang.Read():
                return terms.make("read", node.dtype, operands, tensor_name(node.tensor))
            case lang.Pad():
                read = terms.uncast(operands[0])
                return terms.make("pad", node.dtype, [*read.operands, operands[1]], read.label)
        assert isinstance(node, lang.Apply)
        return terms.same_operation(node.op, node.dtype, operands)

    return fold(root, lambda node, operands: resolve(node, visit(node, operands)))


class Forward:
    """`current` has the builder's name for each of the program's tensors, and `sizes` its name for each size."""

    def __init__(self, program: Program, builder: StepList) -> None:
        self.program, self.builder = program, builder
        self.inputs = {name: builder.claim(name) for name in program.inputs}
        self.current = dict(self.inputs)
        self.sizes: dict[str, Size] = {name: Size.of(Signed(self.current[name])) for name in program.scalar_sizes}
        self._name_lengths()
        for name in program.inputs:
            builder.inputs[self.current[name]] = program.tensors[name].dtype, self._box(name)
        self._refused = {self.resize(rule.excess) for rule in program.rules if rule.is_error}
        self.made: dict[Statement, str] = {}  # the step that each one's target then is
        self._translate_all()

    def _translate_all(self) -> None:
        for statement in self.program.statements:
            self._translate(statement)

    def is_nonzero(self, step: Size) -> bool:
        """Range inference makes the call refuse a stride of 0."""
        return bool(step.constant) or Size.of(1) - step.max(-step) in self._refused

    def resize(self, size: Size) -> Size:
        return size.substitute(self.sizes)

    def _name_lengths(self) -> None:
        """Lengths that the short form requires to be equal get one name, after an index that runs over them."""
        program = self.program
        lengths = [name for name in program.size_names if name not in program.scalar_sizes]
        self.sizes |= {name: Size.of(name) for name in lengths}
        for rule in program.rules:
            if rule.equates:
                kept, dropped = map(self.resize, rule.values)
                if str(kept) in lengths and str(dropped) in lengths:
                    self.sizes = {name: kept if found == dropped else found for name, found in self.sizes.items()}
        wishes = {
            f"{name}.{dim}": index.upper() for name in program.inputs for dim, index in enumerate(self._labels(name))
        }
        self.builder.names |= (taken := set(program.tensors) - self.builder.names)
        distinct = dict.fromkeys(self.sizes[name] for name in lengths)
        named = {size: Size.of(self.builder.claim(wishes.get(str(size), str(size)))) for size in distinct}
        self.builder.names -= taken
        self.sizes |= {name: named[self.sizes[name]] for name in lengths}

    def _labels(self, tensor: str) -> list[str]:
        """A name for each dimension: an index that is used in it, and if possible one from the left-hand side."""
        uses = [(each, s) for s in self.program.statements for each in s.accesses if each.tensor == tensor]
        labels: list[str] = []
        for dim in range(len(self.program.tensors[tensor].box)):
            found = [
                (name not in statement.indices, lang.written_name(name))
                for access, statement in uses
                if not lang.reads_in([access.operands[dim]])
                for name in lang.indices_in([access.operands[dim]])
            ]
            labels.append(unused_name(min(found, key=lambda pair: pair[0])[1] if found else "ijkl"[dim % 4], labels))
        return labels

    def _box(self, tensor: str, labels: Sequence[str] = ()) -> Axes:
        box = dict(zip(labels or self._labels(tensor), self.program.tensors[tensor].box, strict=True))
        return self._ranges(box, list(box))

    def _ranges(self, ranges: Mapping[str, Range], names: Sequence[str]) -> Axes:
        return {name: Range(self.resize(ranges[name].lo), self.resize(ranges[name].hi)) for name in names}

    def _term(self, root: lang.Expr) -> Term:
        return as_term(root, self.current.__getitem__, self.resize)

    def _earlier(self, tensor: str, axes: Axes) -> Term:
        dtype = self.program.tensors[tensor].dtype
        if tensor not in self.current:
            return terms.number(0, dtype.computed_as)
        return terms.cast(terms.make("read", dtype, map(terms.index, axes), self.current[tensor]), dtype.computed_as)

    def _translate(self, statement: Statement) -> None:
        name, dtype = statement.target, self.program.tensors[statement.target].dtype
        box, value = self._box(name, () if statement.scatter else statement.indices), self._term(statement.value)
        if statement.scatter:
            value = self._scatter(statement, statement.scatter, box, value)
        else:
            value = self._assignment(statement, box, value)
        value = terms.cast(value, dtype)
        if not self.builder.is_whole_step(value, box):
            value = self.builder.add(Step(name, box, value))
        self.current[name] = self.made[statement] = value.label

    def _scatter(self, statement: Statement, element: lang.Read, box: Axes, value: Term) -> Term:
        assert statement.reducer
        start = terms.number(statement.reducer.identity(element.dtype), value.dtype)
        if statement.start is Start.CONTENTS:
            start = self._earlier(statement.target, box)
        points = self._ranges(statement.ranges, [*statement.indices, *statement.reduced])
        place = tuple(map(self._term, element.operands))
        step = Step(statement.target, box, value, statement.reducer, points, place=place, start=start)
        return self.builder.add(replace(step, domain=self._domain(statement)))

    def _domain(self, statement: Statement) -> Term | None:
        ranges = ([terms.index(index), *map(self._term, bounds)] for index, bounds in statement.bounds.items())
        return terms.both(*(terms.make("between", DType.BOOL, each) for each in ranges))

    def _ranked(self, statement: Statement, step: Step) -> Term:
        """The best terms are those at the best positions, and so only they get a gradient."""
        assert step.reducer and step.rank
        [index], count = step.reduced, None
        position = self.builder.add(replace(step, name=f"{step.name}_at", gives_position=True))
        if index in statement.bounds:
            lo, hi = map(self._term, statement.bounds[index])
            count = terms.apply("lt", terms.index(step.rank), terms.apply("sub", hi, lo))
        exists = step.domain and terms.substitute(step.domain, {index: position})
        missing = terms.number(step.reducer.identity(step.dtype), step.dtype)
        return terms.select(terms.both(exists, count), terms.substitute(step.value, {index: position}), missing)

    def _assignment(self, statement: Statement, box: Axes, value: Term) -> Term:
        name, reducer = statement.target, statement.reducer
        axes, reduced = (self._ranges(statement.ranges, names) for names in (statement.indices, statement.reduced))
        domain, dtype = self._domain(statement), self.program.tensors[name].dtype
        step = Step(name, axes, value, reducer, reduced, statement.gives_position, domain=domain, rank=statement.rank)
        if reduced:
            value = self._ranked(statement, step) if step.rank and not step.gives_position else self.builder.add(step)
            value = terms.cast(value, dtype.computed_as)
        elif domain:
            otherwise = terms.number(reducer.identity(dtype), value.dtype) if reducer else self._earlier(name, box)
            value = terms.select(domain, value, otherwise)
        if reducer and statement.start is Start.CONTENTS:
            wide = DType.INT32 if value.dtype is DType.BOOL else value.dtype
            pair = (terms.cast(each, wide) for each in (self._earlier(name, box), value))
            value = terms.cast(terms.apply(reducer.value, *pair), value.dtype)
        tests = (terms.within(terms.index(each), axes[each], (dim.lo, dim.hi - 1)) for each, dim in box.items())
        covered = terms.both(*tests)
        return terms.select(covered, value, self._earlier(name, box)) if covered else value
