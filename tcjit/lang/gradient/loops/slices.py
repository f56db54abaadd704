"""What a loop does to the tensors that it writes: which it carries, which it fills a slice at a time, and how far."""

from collections.abc import Collection, Sequence
from itertools import product

from tcjit.lang.affine import form_of
from tcjit.lang.check.ragged import passed_on
from tcjit.lang.dtypes import DType
from tcjit.lang.loops import Nest, live_before, sliced_dims
from tcjit.lang.program import Apply, Expr, Loop, Program, Statement
from tcjit.lang.sizes import Size
from tcjit.support.graph import walk


def carried(nest: Nest, program: Program) -> set[str]:
    """The tensors whose values matter after the step that writes them."""
    outside = (each for each in program.statements if nest.loop not in each.loops)
    used = {name for each in outside for name in live_before([each], (), program.tensors)}
    return live_before(nest.body, (), program.tensors, may_skip_any=True) | used | set(program.results)


def own_slice(nest: Nest, tensor: str, dims: Collection[int]) -> tuple[int, Expr, int] | None:
    """If each step writes only a slice of its own: its dimension, its subscript, and that one's stride of 1 or -1."""
    writes = [each for each in nest.statements if each.target == tensor]
    first, loop = writes[0], nest.loop
    outer = first.loop_indices[: first.loops.index(loop)]
    for dim in (dim for dim in dims if all(dim in sliced_dims(each) for each in writes)):
        place, *others = (each.scatter.operands[dim] for each in writes if each.scatter)
        form = form_of(place)
        if not form or form.quotients or not form.indices <= {*outer, loop.index}:
            continue
        strides = [each.constant for each in form.steps(loop.index)]
        if strides in ([1], [-1]) and all(distance(each, place) == 0 for each in others):
            return dim, place, strides[0] or 0
    return None


def _difference(first: Expr, second: Expr) -> Expr:
    return Apply(DType.INT64, (first, second), "sub")


def distance(subscript: Expr, place: Expr) -> int | None:
    form = form_of(_difference(subscript, place))
    return form.offset.constant if form and not form.parts else None


def sides(subscript: Expr, place: Expr, statement: Statement, loop: Loop) -> set[int]:
    """The signs that the subscript less the place may have, where the statement reads it."""
    inner = statement.loops[statement.loops.index(loop) + 1 :]
    bounds = {each.index: each.bounds for each in inner} | dict(statement.bounds)
    found = {-1, 0, 1}
    for limit in passed_on(_difference(subscript, place), loop.hull, bounds):
        sign = 1 if limit.is_upper else -1
        reach = limit.form.extremes(statement.ranges)[limit.is_upper] * sign
        found -= {sign, 0} if (-reach - 1).never_negative else {sign} if (-reach).never_negative else set()
    return found or {0}


def most_steps(loop: Loop, outer: Sequence[Loop]) -> Size:
    """A literal if the bounds keep a fixed distance, as a chunk's do."""

    def choices(bound: Expr, op: str) -> list[Expr]:
        return list(walk([bound], lambda node: node.operands if isinstance(node, Apply) and node.op == op else ()))

    hulls = {each.index: each.hull for each in outer}
    pairs = product(choices(loop.bounds[1], "min"), choices(loop.bounds[0], "max"))
    forms = filter(None, (form_of(_difference(hi, lo)) for hi, lo in pairs))
    counts = [count for form in forms if (count := form.extremes(hulls)[1].constant) is not None]
    return Size.of(max(min(counts), 0)) if counts else loop.hull.length
