"""A checked program: every conversion is explicit, and every range is an expression in the sizes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from tcjit.errors import ProgramError, ProgramWarning, ShapeError
from tcjit.lang.dtypes import DType
from tcjit.lang.sizes import Range, Size
from tcjit.lang.source import Span
from tcjit.support.forking import cached_property
from tcjit.support.graph import fold, walk
from tcjit.support.messages import warn

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
BIT_OPERATIONS = {"bit_and": "&", "bit_or": "|", "bit_xor": "^", "shift_left": "<<", "shift_right": ">>"}


@dataclass(frozen=True, eq=False)
class Expr:
    """Arithmetic on sizes and indices has type int64; none has a narrow float type or bool."""

    dtype: DType
    operands: tuple["Expr", ...]


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    value: int | float


@dataclass(frozen=True, eq=False)
class SizeValue(Expr):
    size: Size


@dataclass(frozen=True, eq=False)
class Index(Expr):
    name: str


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """One element of a tensor. The operands are its subscripts, as int64."""

    tensor: str
    span: Span
    is_padded: bool = False  # it belongs to a Pad, so it may be out of range


@dataclass(frozen=True, eq=False)
class Pad(Expr):
    """The first operand, which is `read` or a cast of it, where that is in range. The second is evaluated elsewhere."""

    read: Read


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """A built-in, a comparison, a bit operation, or one of: add sub mul div mod neg and or not select cast.

    The count of a shift and the arguments of `random` are int64.
    """

    op: str


Bounds = tuple[Expr, Expr]  # from, and up to but not including


class Reducer(Enum):
    SUM = "add"
    PRODUCT = "mul"
    MIN = "min"
    MAX = "max"
    ANY = "any"  # of a scatter with `=`, which keeps one of the terms
    SOFTMAX = "softmax"  # no statement has it: the compiler makes it of a maximum and a sum of exponentials

    def identity(self, dtype: DType) -> int | float:
        if self is Reducer.SOFTMAX:
            return 0xFF80_0000  # the bits of minus infinity, and above them a sum of 0
        lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
        return {"add": 0, "any": 0, "mul": 1, "min": highest, "max": lowest}[self.value]


class Start(Enum):
    """What a reducing statement combines its terms with."""

    IDENTITY = "identity"
    CONTENTS = "contents"
    CALLER = "caller"  # the contents of `out=` if there is one, or else the identity


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType
    box: tuple[Range, ...]

    def __str__(self) -> str:
        return f"{self.dtype}({', '.join(map(str, self.box))}) {self.name}"


@dataclass(frozen=True, eq=False)
class Loop:
    """Its statements are the neighbours that name it. `bounds` may use outer loops' indices, and lie in the `hull`."""

    span: Span
    index: str
    bounds: Bounds
    hull: Range
    is_reversed: bool = False

    @property
    def is_dependent(self) -> bool:
        """If not, it runs over its whole hull."""
        return bool(indices_in(self.bounds))


@dataclass(frozen=True, eq=False)
class Statement:
    """`indices` stand bare on the left, and `reduced` has every other index.

    A scatter has the element that it writes in `scatter`, and its `start` applies to the whole target.
    With `gives_position`, the target gets the value of the one reduced index at which the `reducer` finds its extreme.
    With a `rank`, that left-hand index counts the best terms, from the extreme on.

    A *ragged* index has `bounds`, which may use the indices before it there, and those that are not ragged. Its entry
    in `ranges` is then its *hull*: a range that leaves the hull, and is not empty, is at fault.

    The indices of the `loops` around it have their hulls in `ranges`, and are neither in `indices` nor `reduced`. They
    stand on the left only in a *slice write*: a scatter that copies a whole temporary into one slice of its target.
    """

    span: Span
    target: str
    indices: tuple[str, ...]
    reduced: tuple[str, ...]
    ranges: Mapping[str, Range]
    reducer: Reducer | None
    start: Start
    value: Expr
    scatter: Read | None = None
    gives_position: bool = False
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    rank: str | None = None
    loops: tuple[Loop, ...] = ()  # the outermost first

    @property
    def loop_indices(self) -> list[str]:
        return [loop.index for loop in self.loops]

    @property
    def roots(self) -> list[Expr]:
        """All that is evaluated at each point."""
        return [self.value, *(self.scatter.operands if self.scatter else ())]

    @property
    def reads(self) -> list[Read]:
        return reads_in([*self.roots, *self.ends])

    @property
    def ends(self) -> list[Expr]:
        return [end for bounds in self.bounds.values() for end in bounds]

    @property
    def placing(self) -> list[str]:
        """The indices that decide which element of a scatter's target a point is for."""
        found = with_those_in_bounds(indices_in(self.scatter.operands if self.scatter else ()), self.bounds)
        return [index for index in found if index not in self.loop_indices]

    @property
    def accesses(self) -> list[Read]:
        """The reads, and the element that a scatter writes."""
        return [*self.reads, self.scatter] if self.scatter else self.reads


@dataclass(frozen=True)
class Rule:
    """A diagnostic that applies when `excess` is above zero. `message` is filled with `values`."""

    excess: Size
    span: Span
    message: str
    values: tuple[Size, ...]
    fix: str
    is_error: bool = True
    equates: bool = False  # it says that the two values are equal

    def enforce(self, sizes: Mapping[str, int] | None = None) -> None:
        """Raises or warns. `sizes` may be left out if `excess` is constant."""
        if self.excess.evaluate(sizes or {}) <= 0:
            return
        message = self.message.format(*(value if sizes is None else value.evaluate(sizes) for value in self.values))
        if not self.is_error:
            warn(self.span.describe("warning", message, self.fix), ProgramWarning)
        else:
            raise self.span.error(message, self.fix, ProgramError if sizes is None else ShapeError)


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    tensors: Mapping[str, Tensor]
    statements: tuple[Statement, ...]
    rules: tuple[Rule, ...]
    declarations: Mapping[str, Span]
    scalar_sizes: tuple[str, ...] = ()  # integer inputs that act as sizes, of the same name; they are never read
    fingerprint: str = ""  # of the function, with all that it calls
    pairs: frozenset[str] = frozenset()  # the complex tensors, whose parts are the last dimension in `tensors`

    def as_written(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        return Tensor(name, tensor.dtype.as_complex, tensor.box[:-1]) if name in self.pairs else tensor

    @property
    def size_names(self) -> list[str]:
        lengths = (dim.hi for name in self.inputs for dim in self.tensors[name].box)
        return [*dict.fromkeys(length.name for length in lengths if length.name), *self.scalar_sizes]

    @cached_property
    def index_tensors(self) -> set[str]:
        """The tensors whose values, directly or through other tensors, choose what is read or written."""
        found, count = set[str](), -1
        while len(found) > count:  # in a loop, values also come from later statements
            count = len(found)
            for statement in reversed(self.statements):
                reads = statement.reads
                if statement.target not in found or statement.gives_position:  # any data gives a valid position
                    subscripts = [subscript for access in statement.accesses for subscript in access.operands]
                    reads = reads_in([*subscripts, *statement.ends])
                found.update(read.tensor for read in reads)
        return found

    @cached_property
    def updated(self) -> tuple[str, ...]:
        """The inputs that are among the results, and so are updated in place."""
        return tuple(name for name in self.results if name in self.inputs)

    @cached_property
    def new_results(self) -> tuple[str, ...]:
        return tuple(name for name in self.results if name not in self.inputs)

    @cached_property
    def continued_results(self) -> frozenset[str]:
        """The results that start from what `out=` holds."""
        return frozenset(s.target for s in self.statements if s.start is Start.CALLER and s.target in self.results)


def cast(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype is dtype else Apply(dtype, (expr,), "cast")


def reads_in(roots: Iterable[Expr]) -> list[Read]:
    return [node for node in walk(roots) if isinstance(node, Read)]


def indices_in(roots: Iterable[Expr]) -> list[str]:
    return list(dict.fromkeys(node.name for node in walk(roots) if isinstance(node, Index)))


def with_those_in_bounds(indices: Iterable[str], bounds: Mapping[str, Bounds]) -> list[str]:
    """The indices, each after all that its range depends on."""
    return list(walk(indices, lambda index: indices_in(bounds.get(index, ()))))


def rewritten(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds from the leaves up. `rule` gets each node with its operands rewritten, and keeps a padded read one."""

    def visit(node: Expr, operands: list[Expr]) -> Expr:
        node = replace(node, operands=tuple(operands))
        return rule(replace(node, read=reads_in(operands[:1])[-1]) if isinstance(node, Pad) else node)

    return fold(root, visit)


def substituted(root: Expr, values: Mapping[str, Expr]) -> Expr:
    """With expressions for some indices."""
    return rewritten(root, lambda node: values.get(node.name, node) if isinstance(node, Index) else node)


def written_name(tensor: str) -> str:
    """The program's own name for it. What is made from one of its tensors has a dot and a suffix."""
    return tensor.partition(".")[0]


def is_guard(node: Expr) -> bool:
    """Whether the first operand decides if the others are evaluated."""
    return isinstance(node, Apply) and node.op in ("select", "and", "or")


def unguarded_reads(roots: Iterable[Expr]) -> list[Read]:
    """The reads that must be in range at every point."""
    nodes = walk(roots, lambda node: node.operands[:1] if is_guard(node) or isinstance(node, Pad) else node.operands)
    return [node for node in nodes if isinstance(node, Read) and not node.is_padded]


def out_of_range_message(statement: Statement, read: Read) -> str:
    guard = "" if read is statement.scatter else ", or guard the read with '?:'"
    return read.span.describe(
        "error",
        f"a subscript of '{written_name(read.tensor)}' is out of range in the statement '{statement.span.text}'",
        f"subscripts never wrap: keep the index data within the tensor's length{guard}",
    )


def leaves_hull_message(statement: Statement, index: str) -> str:
    return statement.span.describe(
        "error",
        f"the range of '{index}' is out of range of a tensor in the statement '{statement.span.text}'",
        "keep offsets and lengths within the tensors that they point into",
    )
