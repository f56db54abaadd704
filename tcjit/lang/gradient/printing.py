"""Steps as TC statements, which check to the same types and ranges."""

import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.blocks import Item, Repeat
from tcjit.lang.gradient.domains import as_ranges
from tcjit.lang.gradient.steps import Axes, Step, StepList, unused_name
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer, written_name
from tcjit.lang.sizes import Range
from tcjit.support.graph import walk

_CHOICE, _COMPARISON, _SUM, _PREFIX, _ATOM = 1, 4, 9, 11, 12
_INFIX = {
    op: (symbol, level)
    for level, pairs in enumerate(
        """or ||, and &&, lt < le <= gt > ge >= eq == ne !=, bit_or |, bit_xor ^, bit_and &,
        shift_left << shift_right >>, add + sub -, mul * div / mod %""".split(","),
        start=2,
    )
    for op, symbol in zip(pairs.split()[::2], pairs.split()[1::2], strict=True)
}
_ASSIGNMENTS = {Reducer.SUM: "+=", Reducer.PRODUCT: "*=", Reducer.MIN: "min=", Reducer.MAX: "max=", Reducer.ANY: "="}
_WIDTH, _NO_BREAK = 120, "\N{NO-BREAK SPACE}"
_LONGEST_REPEATED = 24  # characters; a longer expression that is used twice becomes a macro


@dataclass(frozen=True)
class _Text:
    """A weak text has no type of its own: it is made of float literals, or of sizes and indices."""

    text: str
    level: int = _ATOM
    is_weak: bool = False

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"

    def typed(self, dtype: DType) -> "_Text":
        return _Text(f"{dtype.keyword}({self.text})") if self.is_weak and dtype is not DType.FLOAT32 else self


class Printer:
    """`declared` has the boxes that the header gives, and `names` the printed name of some tensors."""

    def __init__(self, builder: StepList, declared: Mapping[str, Sequence[Range]], names: Mapping[str, str]) -> None:
        self.builder, self.declared, self.names = builder, declared, names
        self._loops: dict[str, str] = {}  # the printed indices of the loops around the statement at hand

    def function(self, name: str, results: Mapping[str, str], steps: Sequence[Item]) -> str:
        """`results` has the name of the gradient of some inputs."""

        def parameter(name: str, like: str) -> str:
            dtype = self.builder.dtype_of(like).keyword
            lengths = ", ".join(found.hi.as_source() for found in self.declared[like])
            return _unbroken(f"{dtype}({lengths}) {name}" if lengths else f"{dtype} {name}")

        inputs = ", ".join(parameter(each, each) for each in self.declared)
        outputs = ", ".join(parameter(each, like) for like, each in results.items())
        lines = [_wrapped("", f"def {name}({inputs})", f"-> ({outputs}) {{")]
        return "\n".join([*lines, *self._block(steps), "}"])

    @property
    def _indent(self) -> str:
        return "    " * (len(self._loops) + 1)

    def _block(self, items: Sequence[Item]) -> list[str]:
        lines = []
        for item in items:
            if isinstance(item, Repeat):
                lines += self._loop(item)
            elif isinstance(item, Step):
                lines += self._statements(item)
        return lines

    def _loop(self, loop: Repeat) -> list[str]:
        header, texts = loop.header, dict[Term, _Text]()
        ends = [terms.rename(_unwidened(end), self._loops) for end in (header.lo, header.hi)]
        for node in walk(ends):
            texts[node] = self._text(node, texts)
        steps = ":".join(texts[end].at(_CHOICE + 1) for end in ends)
        index = unused_name(written_name(header.index), {*self.builder.names, *self._loops.values()})
        first = f"{self._indent}for {index} in {f'reversed({steps})' if header.is_reversed else steps} {{"
        self._loops[header.index] = index
        body = self._block(loop.body)
        del self._loops[header.index]
        return [first, *body, f"{self._indent}}}"]

    def _statements(self, step: Step) -> list[str]:
        indices = dict(self._loops)
        for name in {**step.axes, **step.reduced}:
            indices[name] = unused_name(written_name(name), {*self.builder.names, *indices.values()})
        step = step.renamed(indices)
        ragged, test = as_ranges(step, self.builder)
        value = step.value
        if step.reducer and test and step.reducer is not Reducer.ANY and not step.gives_position:
            value = terms.select(test, value, terms.number(step.reducer.identity(value.dtype), value.dtype))
        assignment = f"{'arg' if step.gives_position else ''}{_ASSIGNMENTS[step.reducer]}" if step.reducer else "="
        start = step.start
        if step.reducer and not start and not ragged.keys().isdisjoint(step.axes):  # that gives the tensor its extent
            start = terms.number(-1 if step.gives_position else step.reducer.identity(step.dtype), step.dtype)
        assignment += "!" * bool(step.reducer and (not start or step.gives_position))
        place = (
            each.operands[1] if each.op == "select" and each.operands[0] is step.domain and not test else each
            for each in step.place
        )
        target = replace(step, place=tuple(place)).at_target(step.element)
        first = [self._statement(step.element, "=", start, step.axes)] if start and not step.is_in_place else []
        is_written = bool(first) or (step.is_in_place and step.reducer is not Reducer.ANY)
        return [*first, self._statement(target, assignment, value, step.points, is_written, ragged, step.rank)]

    def _statement(
        self,
        target: Term,
        assignment: str,
        value: Term,
        points: Axes,
        is_written: bool = False,
        ragged: Mapping[str, Sequence[Term]] = {},
        rank: str | None = None,
    ) -> str:
        ends = [end for bounds in ragged.values() for end in bounds]
        nodes = list(walk([value, *target.operands, *ends]))
        uses = Counter(operand for node in [*nodes, target] for operand in node.operands)
        texts: dict[Term, _Text] = {}
        macros: dict[str, str] = {}
        for node in nodes:
            texts[node] = text = self._text(node, texts)
            if uses[node] > 1 and len(text.text) > _LONGEST_REPEATED and node.operands:
                name = unused_name(
                    f"t{len(macros) + 1}", {*self.builder.names, *points, *macros, *self._loops.values()}
                )
                macros[name], texts[node] = text.text, _Text(name, is_weak=text.is_weak)
        inferred = set() if ragged else self._inferred([*nodes, target] if is_written else nodes, points)
        clauses = [
            _unbroken(f"{name} {'ranks' if name == rank else 'in'} {r.lo.as_source()}:{r.hi.as_source()}")
            for name, r in points.items()
            if name not in inferred and name not in ragged
        ]
        clauses += [f"{name} = {text}" for name, text in macros.items()]
        for name, bounds in ragged.items():
            clauses.append(_unbroken(f"{name} in {':'.join(texts[_unwidened(end)].at(_CHOICE + 1) for end in bounds)}"))
        # Parentheses say that every part of a sum's term is meant to be in it.
        is_sum = assignment.startswith("+=") and not points.keys() <= {each.label for each in target.operands}
        right = texts[value].typed(value.dtype)
        line = f"{self._read(target, texts)} {assignment} {right.at(_SUM + 1 if is_sum and right.level == _SUM else 0)}"
        return _wrapped(self._indent, line, f"where {', '.join(clauses)}" if clauses else "")

    def _inferred(self, nodes: Sequence[Term], points: Axes) -> set[str]:
        """The indices that need no `where`, because they stand only bare, in dimensions that have their range."""
        fitting, others = set(), set[str]()
        for read in (node for node in nodes if node.op == "read"):
            box = self.declared.get(read.label) or self.builder.axes_of(read.label).values()
            for subscript, valid in zip(read.operands, box, strict=True):
                if subscript.op == "index" and points.get(subscript.label) == valid:
                    fitting.add(subscript.label)
                elif not any(access.subscripts for access in terms.accesses([subscript])):
                    others |= subscript.indices
        return fitting - others

    def _read(self, access: Term, texts: Mapping[Term, _Text]) -> str:
        name, subscripts = self.names.get(access.label, access.label), map(_unwidened, access.subscripts)
        return _unbroken(f"{name}({', '.join(texts[each].text for each in subscripts)})") if access.subscripts else name

    def _text(self, node: Term, texts: Mapping[Term, _Text]) -> _Text:
        match node.op:
            case "number":
                return _number(node.label, node.dtype)
            case "size" if node.equals(lowest := DType.INT64.limits[0]):  # no literal is that large
                return _Text(f"{lowest + 1} - 1", _SUM, is_weak=True)
            case "size" | "index":
                text = node.label.as_source() if node.op == "size" else node.label
                return _Text(text, _ATOM if text.isidentifier() or text.isdigit() else _SUM, is_weak=True)
            case "read":
                return _Text(self._read(node, texts))
            case "pad":
                stored, fallback = self.builder.dtype_of(node.label), texts[node.operands[-1]]
                fallback = fallback if stored is node.dtype else fallback.typed(node.dtype)
                text = f"pad({self._read(node, texts)}, {fallback.text})"
                return _Text(f"{node.dtype.keyword}({text})" if stored.is_narrow else text)
            case "cast":
                return _Text(f"{node.dtype.keyword}({texts[node.operands[0]].text})")
            case "between":
                at, lo, hi = (texts[_unwidened(each)].at(_COMPARISON + 1) for each in node.operands)
                return _Text(f"{at} >= {lo} && {at} < {hi}", _INFIX["and"][1])
            case "bitcast":
                bits = texts[node.operands[0]]
                typed = f"{node.operands[0].dtype.keyword}({bits.text})" if bits.is_weak else bits.text
                return _Text(f"bitcast({node.dtype.keyword}, {typed})")
            case "random":
                return _Text(f"random({', '.join(texts[_unwidened(each)].text for each in node.operands)})")
            case "shift_left" | "shift_right":
                (symbol, level), value, count = _INFIX[node.op], *(texts[each] for each in node.operands)
                value = value if count.is_weak else value.typed(node.dtype)
                return _Text(f"{value.at(level)} {symbol} {count.at(level + 1)}", level, value.is_weak)
            case "select":
                chosen, other = _promoted(node.operands[1:], texts, must_be_typed=True)
                condition = texts[node.operands[0]].at(_CHOICE + 1)
                return _Text(f"{condition} ? {chosen.at(_CHOICE + 1)} : {other.text}", _CHOICE)
        operands = _promoted(node.operands, texts)
        is_weak = all(each.is_weak for each in operands) and node.dtype is not DType.BOOL
        if node.op in _INFIX:
            symbol, level = _INFIX[node.op]
            return _Text(f"{operands[0].at(level)} {symbol} {operands[1].at(level + 1)}", level, is_weak)
        if node.op in ("neg", "not"):
            return _Text(("-" if node.op == "neg" else "!") + operands[0].at(_ATOM), _PREFIX, is_weak)
        return _Text(f"{node.op}({', '.join(each.text for each in operands)})", _ATOM, is_weak)


def _unwidened(position: Term) -> Term:
    """An integer, where the checker will make it int64 again."""
    return position.operands[0] if position.op == "cast" and not position.operands[0].dtype.is_float else position


def _unbroken(text: str) -> str:
    return text.replace(" ", _NO_BREAK)


def _wrapped(indent: str, head: str, tail: str) -> str:
    """`tail` starts a line if the two do not fit on one."""
    further = " " * max(len(indent) + 4, 8)
    wrapper = textwrap.TextWrapper(_WIDTH, indent, further, break_long_words=False, break_on_hyphens=False)
    lines = wrapper.wrap(f"{head} {tail}")
    if len(lines) > 1:
        lines = wrapper.wrap(head)
        wrapper.initial_indent = wrapper.subsequent_indent
        lines += wrapper.wrap(tail)
    return "\n".join(lines).replace(_NO_BREAK, " ")


def _promoted(operands: Sequence[Term], texts: Mapping[Term, _Text], must_be_typed: bool = False) -> list[_Text]:
    """Operands of one type, with no more casts than it takes for promotion to give that type."""
    dtype, found = operands[0].dtype, [texts[each] for each in operands]
    is_counted = [
        each.op == "cast" and each.operands[0].dtype is DType.INT64 and texts[each.operands[0]].is_weak
        for each in operands
    ]
    if any(not (text.is_weak or counted) for text, counted in zip(found, is_counted, strict=True)):
        if dtype.is_float or dtype is DType.INT32:
            pairs = zip(operands, is_counted, strict=True)
            return [texts[each.operands[0] if counted else each] for each, counted in pairs]
    elif dtype is DType.FLOAT64 or must_be_typed:
        found[-1] = found[-1].typed(dtype)
    return found


def _number(value: float, dtype: DType) -> _Text:
    if math.isnan(value):
        return _Text("(inf - inf)", is_weak=True)
    text = _Text(str(np.float32(value)) if dtype is DType.FLOAT32 else repr(value), is_weak=True)
    return replace(text, level=_PREFIX) if text.text.startswith("-") else text
