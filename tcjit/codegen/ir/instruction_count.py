"""How many GPU instructions an expression takes, which both fusion and the cost models go by."""

from collections.abc import Iterable
from math import frexp

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Const, Expr, Op
from tcjit.lang.dtypes import DType
from tcjit.lang.program import BIT_OPERATIONS

_ONE_INSTRUCTION = frozenset("add sub mul min max fmin fmax fma cast select lt le gt ge eq ne and or not".split())
_INSTRUCTIONS = {"div": 8, "exp": 8, "rsqrt": 4, "sqrt": 8, "shuffle_xor": 4, "order_key": 4}
_INSTRUCTIONS |= dict.fromkeys(BIT_OPERATIONS, 1) | {
    "philox_key": 40,
    "philox_word": 14,
}  # four words share their rounds
_INSTRUCTIONS |= dict.fromkeys(
    ("neg", "fabs", "bitcast", "expected", "rounded", "pair", "pair_first", "pair_second"), 0
)
_LIBRARY_INSTRUCTIONS = 24
# Those with a branch to a slow path, and the instructions that this adds to each copy. A quotient's is a subroutine.
_SLOW_PATHS = {"div": 6, "sqrt": 6, "pow": 40, "fmod": 40} | dict.fromkeys("sin cos tan j0 j1 y0 y1".split(), 100)


def instruction_count(values: Iterable[Expr]) -> float:
    return sum(instructions_of(node) for node in al.outside_loads(values) if isinstance(node, Op))


def instructions_of(node: Op) -> float:
    """Arithmetic on data. Index arithmetic mostly folds into addresses once loops are unrolled."""
    if node.operands[0].dtype is INDEX:
        return 0
    is_one = node.name in _ONE_INSTRUCTION or (not node.dtype.is_float and _is_by_power_of_two(node))
    each = 1 if is_one else _INSTRUCTIONS.get(node.name, _LIBRARY_INSTRUCTIONS)
    return (each - adds_product(node)) * (2 if node.dtype is DType.FLOAT64 else 1)


def slow_path_of(node: Expr) -> int:
    """Its length in instructions, or 0. The assembler moves nothing across the branch, not even a load."""
    if not isinstance(node, Op) or not node.dtype.is_float or _is_by_power_of_two(node):
        return 0
    return _SLOW_PATHS.get(node.name, 0)


def _is_by_power_of_two(node: Op) -> bool:
    """Such a quotient or remainder compiles to a product, a shift or a mask."""
    by = node.operands[-1]
    return node.name in ("div", "mod") and isinstance(by, Const) and abs(frexp(by.value)[0]) == 0.5


def adds_product(node: Op) -> bool:
    return node.name in ("add", "sub") and any(isinstance(each, Op) and each.name == "mul" for each in node.operands)
