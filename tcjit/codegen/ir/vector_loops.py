"""Which loops of a CPU kernel become vector instructions."""

from dataclasses import dataclass

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Buffer, Const, Expr, Load, Op, Var
from tcjit.codegen.ir.footprint import irregular_variables, split_offset
from tcjit.codegen.ir.statements import For, If, Move, Store, expressions_of, statements_in
from tcjit.support.graph import walk

_FOLDS = ("add", "mul", "min", "max")


def stride_along(access: Load, lane: Var) -> int | None:
    """None if the access does not move evenly."""
    return None if lane in irregular_variables(access.offset) else split_offset(access.offset).get(lane, 0)


def folded_term(store: Store, lane: Var) -> Expr | None:
    """The term, if the store combines one for each lane into a single place."""
    value = store.value
    if stride_along(store.target, lane) == 0 and isinstance(value, Op) and value.name in _FOLDS:
        own, term = value.operands
        return term if own is store.target and lane in al.variables([term]) and own not in walk([term]) else None
    return None


def is_vector_loop(loop: For) -> bool:
    """Whether it is an innermost unrolled loop whose trips may all run at once."""
    if not loop.unrolled or loop.start is not al.ZERO or not isinstance(loop.stop, Const):
        return False
    lane, statements = loop.var, list(statements_in(loop.body))
    conditions = [each.condition for each in statements if isinstance(each, If)]
    stores = [as_store(each) for each in statements if isinstance(each, Store | Move)]
    if len(conditions) + len(stores) < len(statements) or lane in al.variables(conditions):
        return False
    if not all(stride_along(each.target, lane) or folded_term(each, lane) for each in stores):
        return False
    # Then no trip sees what another writes.
    targets = {each.target.buffer: each.target for each in stores}
    nodes = walk(expr for each in statements for expr in expressions_of(each))
    is_alone = len(stores) == 1 or all(stride_along(each.target, lane) for each in stores)
    return is_alone and all(targets.get(each.buffer, each) is each for each in nodes if isinstance(each, Load))


def as_store(statement: Store | Move) -> Store:
    """A CPU moves one element at a time."""
    return Store(statement.target, statement.source) if isinstance(statement, Move) else statement


@dataclass(frozen=True, eq=False)
class VectorLoad(Expr):
    """The operand is the offset of the first lane, or with no `stride` the offsets of all."""

    buffer: Buffer
    stride: int | None


def first_lane(access: Load, lane: Var) -> Expr:
    return al.substitute(access.offset, {lane: al.ZERO})


def with_vector_loads(value: Expr, lane: Var) -> Expr:
    def rule(old: Expr, node: Expr) -> Expr:
        if not isinstance(old, Load) or (stride := stride_along(old, lane)) == 0:
            return node
        offset = node.operands[0] if stride is None else first_lane(old, lane)
        return VectorLoad(old.dtype, (offset,), old.lo, old.hi, old.multiple, old.buffer, stride)

    return al.rewrite([value], rule)[0]
