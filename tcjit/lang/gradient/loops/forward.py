"""A checked program's loops as scans."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tcjit.lang import program as lang
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.blocks import Fresh, Header
from tcjit.lang.gradient.forward import Forward, as_term
from tcjit.lang.gradient.loops import slices
from tcjit.lang.gradient.loops.scans import History, Scan, ScopedSteps, State, indices, inserted, moved, without, zero
from tcjit.lang.gradient.steps import Axes, Step
from tcjit.lang.gradient.terms import Term
from tcjit.lang.loops import Item, Nest, nested, sliced_dims
from tcjit.lang.program import Loop, Start, Statement
from tcjit.lang.sizes import Range, Size

_LONGEST_LAG = 8  # its gradient is passed along as many variables


@dataclass(frozen=True)
class _View:
    """A history that is being written. `dim` and `place` are the program's."""

    history: History
    loop: Loop
    dim: int
    place: lang.Expr


class LoopForward(Forward):
    """In a loop that writes a tensor a slice at a time, `current` has only the slice of the step at hand."""

    builder: ScopedSteps

    def __init__(self, program: lang.Program, builder: ScopedSteps) -> None:
        self._views: dict[str, list[_View]] = defaultdict(list)  # the outermost first
        self._indices: dict[str, Term] = {}  # of the loops
        super().__init__(program, builder)
        builder.written = list(program.tensors)
        builder.data = [list(self._box(name).values()) for name in (*program.inputs, *program.results)]

    def _translate_all(self) -> None:
        self._translate_block(nested(self.program.statements), ())

    def _translate_block(self, items: Sequence[Item], outer: Sequence[Loop]) -> None:
        for item in items:
            if isinstance(item, Nest):
                self._translate_loop(item, outer)
            else:
                self._statement = item
                self._translate(self._on_view(item))

    def _on_view(self, statement: Statement) -> Statement:
        """A slice write, less the dimensions that histories account for."""
        if not self._views[statement.target] or not statement.scatter:
            return statement
        dims = self._dims(statement.target)
        if set(dims).isdisjoint(sliced_dims(statement)):
            return replace(statement, scatter=None, reducer=None, start=Start.IDENTITY)
        element = replace(statement.scatter, operands=tuple(statement.scatter.operands[dim] for dim in dims))
        return replace(statement, scatter=element)

    def _translate_loop(self, nest: Nest, outer: Sequence[Loop]) -> None:
        builder, scan = self.builder, self._scan(nest.loop, outer)
        written = dict.fromkeys(each.target for each in nest.statements)
        views = {name: view for name in written if (view := self._view(name, nest, scan))}
        carried = slices.carried(nest, self.program)
        firsts = {name: self.current.get(name) for name in written if name in carried and name not in views}
        with builder.inside(scan, scan.body):
            own = {name: builder.variable(name, self.program.tensors[name].dtype, self._box(name)) for name in firsts}
            self.current |= own
            for name, view in views.items():
                self._enter(name, view)
            self._translate_block(nest.body, [*outer, nest.loop])
            nexts = {name: self._settled(self.current[name], list(own.values())) for name in own}
        for name in written:
            if name in views:
                self._close_history(name, scan)
            elif name in own:
                last = builder.variable(f"{lang.written_name(name)}_last", *builder.variables[own[name]])
                self._close_state(State(own[name], firsts[name], nexts[name], last), scan)
                self.current[name] = last
            else:
                self.current.pop(name, None)
        del self._indices[nest.loop.index]
        builder.block.append(scan)

    def _scan(self, loop: Loop, outer: Sequence[Loop]) -> Scan:
        name, hull = f"{loop.index}.{len(self.builder.hulls)}", self._ranges({"": loop.hull}, [""])[""]
        self.builder.hulls[name], self._indices[loop.index] = hull, terms.index(name)
        header = Header(name, self._term(loop.bounds[0]), self._term(loop.bounds[1]), loop.is_reversed)
        if not loop.is_dependent:
            return Scan(header, hull, terms.index(name))
        axis = Range(Size.of(0), self.resize(slices.most_steps(loop, outer)))
        return Scan(header, axis, terms.apply("sub", terms.index(name), header.lo))

    def _view(self, name: str, nest: Nest, scan: Scan) -> _View | None:
        if not (found := slices.own_slice(nest, name, self._dims(name))):
            return None
        (dim, place, stride), box = found, self._box(name)
        own, at = self._dims(name).index(dim), self._term(place)
        is_covered = at.op == "index" and not nest.loop.is_dependent and list(box.values())[own] == scan.axis
        variable = self.builder.variable(name, self.program.tensors[name].dtype, box)
        return _View(History(variable, self.current.get(name), own, at, stride, is_covered), nest.loop, dim, place)

    def _enter(self, name: str, view: _View) -> None:
        self._views[name].append(view)
        if before := view.history.before:
            box = self._box(name)
            old = self.builder.at(before, inserted(indices(box), {view.history.dim: view.history.place}))
            self.current[name] = self.builder.add(Step(name, box, old)).label

    def _settled(self, tensor: str, states: Sequence[str]) -> str:
        """A copy of a state, which may change before another has taken its value."""
        if tensor not in states:
            return tensor
        return str(self.builder.add(self.builder.copy(tensor, tensor)).label)

    def _close_state(self, state: State, scan: Scan) -> None:
        builder = self.builder
        builder.links |= {state.name: [*filter(None, [state.first]), state.next], state.last: [state.name]}
        scan.states.append(state)
        scan.opening.append(builder.copy(state.name, state.first))
        scan.updates.append(builder.copy(state.name, state.next))
        scan.closing.append(builder.copy(state.last, state.name))

    def _close_history(self, name: str, scan: Scan) -> None:
        builder, history = self.builder, self._views[name].pop().history
        history.slice, self.current[name] = self.current[name], history.name
        builder.links[history.name] = [*filter(None, [history.before]), history.slice]
        axes = without(builder.axes_of(history.name), {history.dim: history.place})
        value = builder.at(history.slice, indices(axes))
        scan.histories.append(history)
        first = builder.copy(history.name, None if history.is_covered else history.before)
        scan.opening.append(Fresh(first) if history.is_covered else first)
        scan.records.append(builder.slice_write(history.name, history.dim, history.place, value, axes))

    def _dims(self, tensor: str) -> list[int]:
        taken = [view.dim for view in self._views[tensor]]
        return [dim for dim in range(len(self.program.tensors[tensor].box)) if dim not in taken]

    def _box(self, tensor: str, labels: Sequence[str] = ()) -> Axes:
        dims, box = self._dims(tensor), self.program.tensors[tensor].box
        labels = labels or [label for dim, label in enumerate(self._labels(tensor)) if dim in dims]
        return self._ranges({label: box[dim] for label, dim in zip(labels, dims, strict=True)}, labels)

    def _term(self, root: lang.Expr) -> Term:
        return as_term(root, str, self.resize, self._resolve)

    def _resolve(self, node: lang.Expr, term: Term) -> Term:
        if isinstance(node, lang.Index):
            return self._indices.get(node.name, term)
        if isinstance(node, lang.Pad) or (isinstance(node, lang.Read) and not node.is_padded):
            read = node.read if isinstance(node, lang.Pad) else node
            return self._read(read, term, list(term.subscripts), self._views[read.tensor])
        return term

    def _read(self, read: lang.Read, access: Term, subscripts: list[Term], views: Sequence[_View]) -> Term:
        """A slice that the loop has passed is in the history. One that it has not reached holds what it held before."""

        def from_tensor(tensor: str | None) -> Term:
            if tensor is None:
                box = self.builder.axes_of(views[0].history.name) if views else self._box(read.tensor)
                tensor = self.builder.add(Step(read.tensor, box, zero(read.dtype))).label
            return moved(access, tensor, subscripts, read.dtype)

        if not views:
            return from_tensor(self.current.get(read.tensor))
        view, history = views[0], views[0].history
        at, ahead = subscripts[history.dim], -history.stride if view.loop.is_reversed else history.stride
        sides = slices.sides(read.operands[view.dim], view.place, self._statement, view.loop)
        arms = []
        if 0 in sides:
            rest = [each for dim, each in enumerate(subscripts) if dim != history.dim]
            arms.append(("eq", self._read(read, access, rest, views[1:])))
        if -ahead in sides:
            lag = (slices.distance(read.operands[view.dim], view.place) or 0) * -ahead
            if 0 < lag <= _LONGEST_LAG and at.indices == history.place.indices:
                history.lags[at] = lag
            else:
                history.is_searched = True
            arms.append(("lt" if ahead > 0 else "gt", from_tensor(history.name)))
        value = from_tensor(history.before) if ahead in sides else arms.pop()[1]
        for test, arm in reversed(arms):
            value = terms.select(terms.apply(test, at, history.place), arm, value)
        return value
