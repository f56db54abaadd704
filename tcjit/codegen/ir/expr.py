"""The expressions of the loop IR. Nodes and buffers are interned, so equal ones are one object.

Build them with `tcjit.codegen.ir.algebra`, which simplifies. Evaluating one has no effect and cannot trap: the
bounds of every load's offset lie inside its buffer.
"""

import weakref
from dataclasses import dataclass
from enum import Enum
from typing import Any

from tcjit.lang.dtypes import DType
from tcjit.lang.program import Reducer
from tcjit.support.forking import child_safe_lock

INDEX = DType.INT64
WIDEST_ACCESS_BYTES = 16

_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Any]" = weakref.WeakValueDictionary()
_interning = child_safe_lock()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        # Only a constant's value can be a float. repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = (cls, *fields[:-1], repr(fields[-1])) if type(fields[-1]) is float else (cls, *fields)
        node = _interned.get(key)
        if node is None:
            with _interning:
                node = _interned.setdefault(key, type.__call__(cls, *fields))
        return node


class _InternedBuffer(_Interned):
    def __call__(cls, *fields: Any, **named: Any) -> Any:
        return super().__call__(*vars(type.__call__(cls, *fields, **named)).values())


class Space(Enum):
    GLOBAL = "global"
    SHARED = "shared"
    REGISTERS = "registers"

    __hash__ = object.__hash__  # Enum's own is written in Python, and every load's key has a buffer


@dataclass(frozen=True, eq=False)
class Buffer(metaclass=_InternedBuffer):
    """Flat memory. `size` counts the elements that matter; a strided input may reach further, or backwards."""

    name: str
    dtype: DType
    space: Space
    size: int
    alignment_bytes: int = WIDEST_ACCESS_BYTES

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, tuple(vars(self).values())

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Expr(metaclass=_Interned):
    """An integer's value lies in `lo..hi` and is divisible by `multiple`. Floats leave all three at 0."""

    dtype: DType
    operands: tuple["Expr", ...]
    lo: int
    hi: int
    multiple: int


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float


@dataclass(frozen=True, eq=False)
class Var(Expr):
    name: str

    @property
    def extent(self) -> int:
        """How many values an axis or a loop counter takes, at most."""
        return self.hi + 1

    @property
    def is_fixed(self) -> bool:
        """A counter with one value needs no loop, and stands for that value."""
        return self.dtype is INDEX and self.lo == self.hi


@dataclass(frozen=True, eq=False)
class DynamicCounter(Var):
    """It stays below `length`, which depends on dynamic sizes and is at least 1."""

    length: Expr


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    """Index arithmetic that cannot overflow: each operand times its factor, plus a constant."""

    factors: tuple[int, ...]
    constant: int


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """An operation of the language, a primitive, `expected`, or `rounded`: a product that no addition is fused with."""

    name: str


@dataclass(frozen=True, eq=False)
class Confined(Op):
    """`position` if that is from 0 and below `length`, and otherwise any number that is."""

    @property
    def position(self) -> Expr:
        return self.operands[0]

    @property
    def length(self) -> Expr:
        return self.operands[1]


@dataclass(frozen=True, eq=False)
class Padded(Confined):
    """Where its position is out of range, the load whose offset has it gives `fill`. Only tiled stages have these."""

    @property
    def fill(self) -> Expr:
        return self.operands[2]


@dataclass(frozen=True, eq=False)
class Load(Expr):
    buffer: Buffer

    @property
    def offset(self) -> Expr:
        return self.operands[0]


# The remaining nodes exist only until fusion is over.


@dataclass(frozen=True, eq=False)
class Element(Expr):
    """A tensor at the subscripts that are the operands."""

    tensor: str


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """The one operand, combined over every point of `axes`. No reduction inside it may have one of those."""

    reducer: Reducer
    axes: tuple[Var, ...]
    is_ordered: bool  # every schedule takes the terms one by one, in the order of the axes


@dataclass(frozen=True, eq=False)
class Scatter(Expr):
    """Combines the first operand into `target`, if the second is true. The rest are the subscripts."""

    target: str
    reducer: Reducer


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """The first operand. Using it while the second is false is the fault numbered `site`."""

    site: int
