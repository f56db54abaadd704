"""Where a kernel may round otherwise than the program is written, decided once for the whole program.

There are three such freedoms: a reciprocal for a division, a fused multiply-add, and the order of a sum. A value that
is computed in two places takes the same ones in both, so that `z - max(z)` is 0 at the maximum. The compilers behind
this one take none of their own.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import reductions
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Checked, Const, Element, Expr, Op, Reduce, Scatter, Var
from tcjit.codegen.ir.summation import LONGEST_PLAIN_SUM
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import Reducer
from tcjit.support.graph import walk

_SMOOTH = frozenset("add sub mul div neg cast".split())
_STEPS = frozenset("floor ceil trunc round rint bitcast fmod remainder logb copysign nextafter".split())


class _ValueNumbers(dict[Expr, int]):
    """Equal for expressions that differ only in their subscripts, or in which of their parts have names."""

    def __init__(self, definitions: Sequence[Definition]) -> None:
        numbers, tensors = dict[Hashable, int](), dict[str, int]()
        self.products: set[int] = set()
        for definition in definitions:
            for node in walk([definition.value]):
                if isinstance(node, Element) and node.tensor in tensors:
                    self[node] = tensors[node.tensor]
                elif isinstance(node, Checked):
                    self[node] = self[node.operands[0]]
                else:
                    self[node] = numbers.setdefault(self._key(node), len(numbers))
                if _is_float_op(node, "mul"):
                    self.products.add(self[node])
            tensors[definition.written] = self[definition.value]

    def _key(self, node: Expr) -> Hashable:
        if isinstance(node, Element):
            return node.tensor
        if not node.dtype.is_float or not node.operands:
            return node if node.dtype.is_float else None
        operands = [self[each] for each in node.operands]
        name = node.name if isinstance(node, Op) else type(node)
        return name, node.dtype, *(sorted(operands) if name in ("add", "mul") else operands)


def _is_float_op(node: Expr, *names: str) -> bool:
    return isinstance(node, Op) and node.dtype.is_float and node.name in names


def _is_step(node: Expr) -> bool:
    """Whether an operand's last bit can change the result by far more."""
    return _is_float_op(node, *_STEPS) or not node.dtype.is_float


def _reaching(definitions: Sequence[Definition], is_goal: Callable[[Expr], bool]) -> set[Expr]:
    """The values on which some goal depends, directly or through other tensors."""
    found, tensors = set[Expr](), set[str]()
    for definition in reversed(definitions):
        if definition.written in tensors:
            found.add(definition.value)
        for node in reversed(list(walk([definition.value]))):
            if node in found or is_goal(node):
                found.update(node.operands)
            if node in found and isinstance(node, Element):
                tensors.add(node.tensor)
    return found


def before_steps(definitions: Sequence[Definition]) -> set[Expr]:
    """The values whose last bit a comparison, or the like, can turn into far more."""
    return _reaching(definitions, _is_step)


def _rewritten(definition: Definition, rule: Callable[[Expr, Expr], Expr]) -> Definition:
    return replace(definition, value=al.rewrite([definition.value], rule)[0])


def with_reciprocals(definitions: Sequence[Definition]) -> list[Definition]:
    """Multiplies by the reciprocal of a divisor that stays the same along some axis, unless the last bit can show."""
    quotients = {each: [n for n in walk([each.value]) if _is_float_op(n, "div")] for each in definitions}
    if not any(quotients.values()):
        return list(definitions)
    numbers = _ValueNumbers(definitions)
    exact = {numbers[node] for node in before_steps(definitions)}
    divided = exact | {
        numbers[node] for each, found in quotients.items() if found for node in set(found) - set(_hoistable(each))
    }

    def rule(old: Expr, node: Expr) -> Expr:
        if _is_float_op(old, "div") and numbers[old] not in divided:
            return _by_reciprocal(*node.operands)
        is_sum = isinstance(node, Reduce) and node.reducer is Reducer.SUM and node.dtype.is_float
        if is_sum and numbers[old.operands[0]] not in exact:
            return al.rebuild(node, [_without_constant_divisor(node.operands[0])])
        return node

    return [_rewritten(each, rule) if quotients[each] else each for each in definitions]


def _without_constant_divisor(term: Expr, depth: int = 4) -> Expr:
    """A division for every term of a mean would cost more than loading it. Its gradient has guards and factors too."""
    match term:
        case Op(name="div", operands=(dividend, Const(value=divisor))) if 2**-100 < abs(divisor) < 2**100:
            return al.op("mul", dividend, al.const(1 / divisor, term.dtype))
        case Op(name="mul" | "select", operands=operands) if depth:
            return al.rebuild(
                term, [_without_constant_divisor(x, depth - 1) if x.dtype.is_float else x for x in operands]
            )
    return term


def _hoistable(definition: Definition) -> Iterator[Expr]:
    """The quotients that only arithmetic follows in their statement, and whose divisor lacks an axis."""

    def follow(node: Expr) -> Sequence[Expr]:
        is_smooth = _is_float_op(node, *_SMOOTH) or isinstance(node, Reduce | Scatter | Checked)
        return node.operands if is_smooth else ()

    nodes = list(walk([definition.value], follow))
    axes = {*definition.axes, *(axis for node in nodes if isinstance(node, Reduce) for axis in node.axes)}
    for node in (each for each in nodes if _is_float_op(each, "div")):
        dividend, divisor = node.operands
        if not isinstance(divisor, Const) and (al.variables([dividend]) - al.variables([divisor])) & axes:
            yield node


def _by_reciprocal(dividend: Expr, divisor: Expr) -> Expr:
    """The reciprocal of a very small or very large number is out of range, so those are scaled first."""
    size, one, far = al.op("fabs", divisor), al.const(1, divisor.dtype), 2.0**60
    large, small = al.const(far, divisor.dtype), al.const(1 / far, divisor.dtype)
    scale = al.select(al.op("lt", size, small), large, al.select(al.op("gt", size, large), small, one))
    return al.op("mul", al.op("mul", dividend, al.op("div", one, al.op("mul", divisor, scale))), scale)


def with_repeatable_rounding(groups: Sequence[Group]) -> list[Group]:
    """Marks the products that no addition may fuse with, and the sums that keep their order."""
    definitions = [output for group in groups for output in group.outputs]
    numbers, ordered = _ValueNumbers(definitions), _repeated_sums(groups, definitions)
    nodes = list(walk(each.value for each in definitions))
    users = (node for node in nodes if not (_is_float_op(node, "add", "sub") or isinstance(node, Checked)))
    seen = {numbers[operand] for node in users for operand in node.operands}
    seen |= {numbers[each.value] for each in definitions}

    def rule(old: Expr, node: Expr) -> Expr:
        if isinstance(node, Reduce) and node.axes in ordered:
            return al.reduction(node.reducer, node.axes, node.operands[0], is_ordered=True)
        if not _is_float_op(old, "add", "sub"):
            return node
        own = [numbers[each] for each in old.operands]
        kept = seen & set(own)
        if numbers.products.issuperset(own):  # two products may cancel, and only one can be fused in any case
            kept |= {min(own)} if _is_float_op(old, "add") else set(own)
        pairs = zip(node.operands, own, strict=True)
        return al.rebuild(node, [al.rounded(each) if at in kept & numbers.products else each for each, at in pairs])

    return [Group(tuple(_rewritten(output, rule) for output in group.outputs)) for group in groups]


def _repeated_sums(groups: Sequence[Group], definitions: Sequence[Definition]) -> set[tuple[Var, ...]]:
    """The axes of the float sums that several sweeps compute, and that a step or an extreme depends on."""
    sweeps: dict[tuple[Var, ...], set[Hashable]] = defaultdict(set)
    for at, group in enumerate(groups):
        values = [output.value for output in group.outputs]
        for outer in walk(values, lambda node: () if isinstance(node, Reduce) else node.operands):
            if isinstance(outer, Reduce):
                for node in filter(_depends_on_order, reductions(outer)):
                    sweeps[node.axes].add((at, *map(al.length, outer.axes)))
    repeated = {axes for axes, found in sweeps.items() if len(found) > 1 and al.points(axes) <= LONGEST_PLAIN_SUM}
    if not repeated:
        return repeated
    picked = _reaching(definitions, lambda n: _is_step(n) or (isinstance(n, Reduce) and not _depends_on_order(n)))
    return repeated & {node.axes for node in picked if isinstance(node, Reduce)}


def _depends_on_order(node: Reduce) -> bool:
    return node.dtype.is_float and node.reducer in (Reducer.SUM, Reducer.PRODUCT)
