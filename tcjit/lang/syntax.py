"""The syntax tree: a program as it was written."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tcjit.lang.builtins import ARITY, REDEFINABLE, is_built_in
from tcjit.lang.dtypes import BY_NAME, DType
from tcjit.lang.source import Span
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk
from tcjit.support.messages import counted

ANY = "any"  # the type of a parameter that takes its argument's


@dataclass(frozen=True, eq=False)
class Expr:
    span: Span
    text: str
    operands: tuple["Expr", ...] = ()


def _from_postfix(nodes: list[tuple[type[Expr], Span, str, int]]) -> Expr:
    """The pickles of release 0.1.0 name this function."""
    stack: list[Expr] = []
    for kind, span, text, count in nodes:
        first = len(stack) - count
        stack[first:] = [kind(span, text, tuple(stack[first:]))]
    return stack[0]


class Number(Expr):
    pass


class Name(Expr):
    pass


class LengthOf(Expr):
    """`x.1`."""


class Call(Expr):
    """A read, a built-in or a cast: only the scope can tell which."""


class BuiltIn(Call):
    """A call that has come from another function, so the names around it cannot hide what it means."""


class CastLike(Expr):
    """`x.dtype(e)`."""


class Run(Expr):
    """`...`."""


class Operator(Expr):
    """Prefix, binary, or `?:`, by the number of operands."""


@dataclass(frozen=True)
class InClause:
    index: Name
    lo: Expr
    hi: Expr


class RanksClause(InClause):
    """`r ranks 0:K`."""


@dataclass(frozen=True)
class Macro:
    name: Name
    value: Expr


@dataclass(frozen=True)
class Exists:
    value: Expr


Clause = InClause | Macro | Exists


@dataclass(frozen=True, eq=False)
class Loop:
    """`for index in lo:hi { ... }`. Its statements are those that name it."""

    span: Span
    index: Name
    lo: Expr
    hi: Expr
    is_reversed: bool


@dataclass(frozen=True)
class Statement:
    span: Span
    target: Name
    subscripts: tuple[Expr, ...]
    assignment: Operator
    value: Expr
    clauses: tuple[Clause, ...]
    loops: tuple[Loop, ...] = ()  # around it, the outermost first
    further_targets: tuple[Name, ...] = ()  # of `(a, b) = g(s)`
    # Of a callee's statement:
    arguments: tuple["Argument", ...] = ()  # of the calls that start with it
    needs_equal_lengths: bool | None = None  # whether the callee is a short form

    @property
    def expressions(self) -> list[Expr]:
        parts = [part for clause in self.clauses for part in vars(clause).values()]
        parts += [part for loop in self.loops for part in (loop.index, loop.lo, loop.hi)]
        return [self.target, *self.further_targets, *self.subscripts, self.assignment, self.value, *parts]


@dataclass(frozen=True)
class Parameter:
    name: Name
    type: Name | None = None
    dims: tuple[Expr, ...] | None = None


@dataclass(frozen=True)
class Argument:
    """What is passed for a parameter, whose lengths are in the caller's terms."""

    value: Expr
    parameter: Parameter
    call: Expr
    callee: "Function"
    is_result: bool = False  # it passes the other way, over the caller's tensor that `parameter` names


@dataclass(frozen=True, eq=False)
class ValueFunction:
    """`def f(a, b) = value`. It may call its `siblings`."""

    span: Span
    name: str
    parameters: tuple[Name, ...]
    value: Expr
    siblings: Mapping[str, "Definition"] = field(default_factory=dict, repr=False)

    @cached_property
    def callees(self) -> dict[str, "Definition"]:
        own = {each.text for each in self.parameters}
        called = (node.text for node in walk([self.value]) if isinstance(node, Call) and node.text not in own)
        return {name: self.siblings[name] for name in called if _means_sibling(name, self.siblings)}

    @cached_property
    def fingerprint(self) -> str:
        numbers = {each.text: f"${at}" for at, each in enumerate(self.parameters)}
        numbers |= {name: each.fingerprint for name, each in self.callees.items()}
        return _digest([f"{numbers.get(node.text, node.text)}/{len(node.operands)}" for node in walk([self.value])])


def _means_sibling(name: str, siblings: Mapping[str, "Definition"]) -> bool:
    """In an expression, a function of tensors does not hide a built-in."""
    return name in siblings and (isinstance(siblings[name], ValueFunction) or not is_built_in(name))


def _digest(words: list[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


class _Nothing(dict[str, "Definition"]):
    __hash__ = object.__hash__  # type: ignore[assignment]


@dataclass(frozen=True)
class Function:
    span: Span
    name: str
    inputs: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    statements: tuple[Statement, ...]
    short_form: bool = False
    names_results: bool = True  # a short form may leave its result to be the last statement's tensor
    declared: tuple[Parameter, ...] = ()  # the results of its callees, once those are written out
    # What it may call: the rest of its text, or else some kernels. The default serves pickles that lack it.
    siblings: Mapping[str, "Definition"] = field(default=_Nothing(), compare=False, repr=False)

    @property
    def expressions(self) -> list[Expr]:
        signature = (part for each in self.inputs + self.results for part in (each.name, *(each.dims or ())))
        return [*signature, *(part for statement in self.statements for part in statement.expressions)]

    @property
    def written_names(self) -> set[str]:
        return {each.text for statement in self.statements for each in (statement.target, *statement.further_targets)}

    @property
    def own_names(self) -> set[str]:
        """Of its tensors and sizes."""
        lengths = walk(dim for each in self.inputs + self.results for dim in each.dims or ())
        sizes = {node.text for node in lengths if isinstance(node, Name)}
        return self.written_names | sizes | {each.name.text for each in self.inputs}

    @cached_property
    def declared_dtypes(self) -> dict[str, DType]:
        return {x.name.text: BY_NAME[x.type.text] for x in self.inputs if x.type and x.type.text in BY_NAME}

    @property
    def has_input_run(self) -> bool:
        return any(isinstance(dim, Run) for each in self.inputs for dim in each.dims or ())

    @property
    def is_generic(self) -> bool:
        """Whether its arguments decide some types or ranks."""
        return self.short_form or self.has_input_run or any(x.type and x.type.text == ANY for x in self.inputs)

    @cached_property
    def callees(self) -> dict[str, "Definition"]:
        """Its own tensors hide functions of the same name."""
        if not self.siblings:
            return {}
        own = self.own_names
        called = [node.text for node in walk(self.expressions) if isinstance(node, Call) and node.text not in own]
        whole = {each.value.text for each in self.statements if is_call(each) and self._passes_tensors(each.value)}
        is_meant = (
            name for name in called if name in self.siblings and (name in whole or _means_sibling(name, self.siblings))
        )
        return {name: self.siblings[name] for name in is_meant}

    @property
    def kernels(self) -> dict[str, "Function"]:
        """The functions from elsewhere that its text calls."""
        own = self.span.source
        return {name: x for name, x in self.siblings.items() if isinstance(x, Function) and x.span.source is not own}

    def _passes_tensors(self, call: Expr) -> bool:
        """So that `y = relu(x)` cannot mean the built-in."""
        scalars = {each.name.text for each in self.inputs if each.type and not each.dims}
        scalars |= {
            each.target.text
            for each in self.statements
            if not each.subscripts
            and not (is_call(each) and each.value.text in self.siblings and not is_built_in(each.value.text))
        }
        tensors = (self.written_names | {each.name.text for each in self.inputs}) - scalars
        return any(isinstance(each, Name) and each.text in tensors for each in call.operands)

    def callee_of(self, statement: Statement) -> "Function | None":
        callee = self.callees.get(statement.value.text) if is_call(statement) else None
        is_on_element = is_built_in(statement.value.text) and not any(
            isinstance(x, Name) for x in statement.value.operands
        )
        return callee if isinstance(callee, Function) and not is_on_element else None

    @cached_property
    def needs_expansion(self) -> bool:
        has_run = any(isinstance(node, Run) for node in walk(self.expressions))
        return bool(self.callees) or has_run or any(each.further_targets for each in self.statements)

    @property
    def fingerprint(self) -> str:
        return self.identity[0]

    @cached_property
    def identity(self) -> tuple[str, tuple[str, ...]]:
        """A fingerprint that ignores names, spacing and comments, and the names in order of appearance.

        Stored tuning results are found by the fingerprint, so it must never change.
        """
        numbers: dict[str, int] = {}

        def spell(node: Expr) -> str:
            name, dot, dim = node.text.partition(".")
            if isinstance(node, Operator | Number | Run):
                return f"{node.text}/{len(node.operands)}"
            if isinstance(node, Call) and name not in numbers and (name in ARITY or name in BY_NAME):
                return f"{BY_NAME.get(name, name)}/{len(node.operands)}"
            return f"${numbers.setdefault(name, len(numbers))}{dot}{dim}/{len(node.operands)}"

        words, loops = [], dict[Loop, int]()
        for parameter in self.inputs + self.results:
            words.append(str(BY_NAME.get(parameter.type.text)) if parameter.type else "_")
            words += map(spell, walk([*(parameter.dims or ()), parameter.name]))
        for statement in self.statements:
            words += [";", *(type(clause).__name__ for clause in statement.clauses)]
            words += [f"for{loops.setdefault(each, len(loops))}/{each.is_reversed}" for each in statement.loops]
            words += map(spell, walk(statement.expressions))
        # `u = relu(s)` may turn out to mean the built-in, as it always did in release 0.1.0.
        sure = (x for name, x in self.callees.items() if not (isinstance(x, Function) and is_built_in(name)))
        return _digest([*words, *(each.fingerprint for each in sure)]), tuple(numbers)


Definition = Function | ValueFunction


def is_call(statement: Statement) -> bool:
    """Whether it has the form `p = f(...)`."""
    is_bare = not statement.subscripts and not statement.clauses and statement.assignment.text == "="
    return is_bare and type(statement.value) is Call


def refuse_builtin_name(name: Expr) -> None:
    if name.text in ARITY and name.text not in REDEFINABLE:
        raise name.span.error(f"'{name.text}' is a built-in function and cannot be redefined", "choose another name")


def require_arguments(call: Expr, parameters: Sequence[str]) -> None:
    if len(call.operands) != len(parameters):
        message = f"'{call.text}' takes {counted(len(parameters), 'argument')}, but has {len(call.operands)}"
        raise call.span.error(message, f"write {call.text}({', '.join(parameters)})")
