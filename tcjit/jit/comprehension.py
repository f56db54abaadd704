"""A parsed function, and the checked programs that its arguments select."""

import re
import textwrap
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcjit.errors import ArgumentError
from tcjit.lang import syntax
from tcjit.lang.binding import Bound, Shape, bind
from tcjit.lang.buckets import Dynamic
from tcjit.lang.check.function import InputType, check, check_untyped, guessed_rank
from tcjit.lang.dtypes import Array, DType
from tcjit.lang.expansion.names import unused
from tcjit.lang.pairs.statements import with_pairs
from tcjit.lang.program import Program
from tcjit.runtime.arrays.tensors import require_dense, tensors_in
from tcjit.runtime.arrays.tracers import is_jax_array, is_traced_number
from tcjit.runtime.arrays.transfer import to_host
from tcjit.runtime.arrays.view import View, dtype_named
from tcjit.runtime.call import arguments
from tcjit.runtime.call.arguments import Argument, Scalar, read_argument, scalar_value
from tcjit.support.graph import walk
from tcjit.support.messages import counted, suggest


@dataclass(frozen=True)
class Placeholder:
    """An input of which only the shape is given, and perhaps the dtype."""

    shape: Shape
    dtype: DType | None = None
    is_number: bool = False  # it stands for a Python number


Described = Argument | Placeholder
Types = tuple[InputType, ...] | None  # only a generic function has them

_MAX_BINDINGS = 1024  # that are remembered; dynamic sizes would add one at every call


def outline(name: str, value: Any) -> Described:
    """Enough of an argument to choose a program by. A tensor or a JAX array is not read, so it may have no memory."""
    if is_jax_array(value):
        with arguments.about_argument(name):
            return Placeholder(tuple(value.shape), dtype_named(value.dtype.name), is_traced_number(value))
    if not tensors_in([value]):
        return read_argument(name, value)
    with arguments.about_argument(name):
        require_dense(value)
        return Placeholder(tuple(value.shape), dtype_named(str(value.dtype).removeprefix("torch.")))


class Comprehension:
    """A parsed function, with the programs and the bindings that its arguments have selected so far."""

    def __init__(
        self,
        function: syntax.Function,
        defaults: Mapping[str, Any] | None = None,
        warn: bool = True,
        program: Program | None = None,
    ) -> None:
        """A `program` stands in for checking the function."""
        self.function, self.defaults = function, dict(defaults or {})
        self.inputs = tuple(parameter.name.text for parameter in function.inputs)
        self._programs: dict[Types, Program] = {}
        self._bound: dict[tuple[Program, tuple[Shape, ...], tuple[int, ...]], Bound] = {}
        self.dynamic_names: tuple[str, ...] = ()
        self._dynamic: dict[Program, Dynamic] = {}
        self.gradient_of: tuple[Comprehension, Types] | None = None  # whose inputs are then its first ones
        if program:
            self._programs[None] = program
        elif function.is_generic:
            check_untyped(function)
        else:
            self._programs[None] = with_pairs(check(function, warn=warn))

    @property
    def declared(self) -> Program | None:
        """The program, unless its types depend on the arguments."""
        return self._programs.get(None)

    @property
    def continues(self) -> bool:
        """Whether some first write reduces without `!`, and so would start from `out=`."""
        first_writes = {each.target.text: each.assignment.text for each in self.function.statements[::-1]}
        symbols = (symbol for name, symbol in first_writes.items() if name not in self.inputs)
        return any(symbol != "=" and not symbol.endswith("!") for symbol in symbols)

    def with_dynamic(self, names: Sequence[str] | str | None) -> "Comprehension":
        """Makes these sizes launch arguments. It must come before any call."""
        listed = names.replace(",", " ").split() if isinstance(names, str) else () if names is None else names
        if not isinstance(listed, Collection) or not all(isinstance(name, str) for name in listed):
            raise ArgumentError(f"dynamic= takes the names of sizes, such as ('N',) or ('x.0',), not {names!r}")
        self.dynamic_names = tuple(listed)
        self._dynamic.clear()
        if self.declared:
            self.dynamic(self.declared)
        known = {*self.inputs, *(self.function.own_names - self.function.written_names)}
        for name in () if self.declared else listed:
            is_of_run = self.function.has_input_run and re.fullmatch(r"N\d+", name)
            if (tensor := name.partition(".")[0]) not in known and not is_of_run:
                example = f"name a dimension of an input, such as '{''.join(self.inputs[:1])}.0'"
                hint = suggest(tensor, self.inputs) or example
                raise ArgumentError(f"dynamic=: {self.function.name} has no size '{name}'; {hint}")
        return self

    def dynamic(self, program: Program) -> Dynamic:
        return self._dynamic.get(program) or self._dynamic.setdefault(program, Dynamic(program, self.dynamic_names))

    def unfilled(self, positional: Sequence[Any]) -> Sequence[str]:
        return self.inputs[len(positional) :]

    def in_order(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        if not named and len(positional) == len(self.inputs):
            return positional
        rest = self.unfilled(positional)
        for name in named:
            if name not in rest:
                unknown = f"is not one of its inputs; {suggest(name, rest)}"
                problem = "is given twice" if name in self.inputs else unknown
                raise ArgumentError(f"{self.function.name}: '{name}' {problem}".rstrip("; "))
        known = self.defaults | dict(named)
        if len(positional) > len(self.inputs) or any(name not in known for name in rest):
            expected = f"{counted(len(self.inputs), 'input')} ({', '.join(self.inputs)})"
            raise ArgumentError(f"{self.function.name}: expected {expected}, but got {len(positional) + len(named)}")
        return [*positional, *(known[name] for name in rest)]

    def describe(self, values: Sequence[Any]) -> list[Described]:
        """The inputs of a call that runs nothing on them, so that shape tuples will do."""

        def one(name: str, value: Any) -> Described:
            if tensors_in([value]) and value.is_meta:
                return outline(name, value)
            if not isinstance(value, tuple):
                return value if isinstance(value, Placeholder) else read_argument(name, value)
            if not all(hasattr(length, "__index__") and length >= 0 for length in value):
                raise ArgumentError(f"the shape of '{name}' must be whole numbers from 0, not {value}")
            return Placeholder(tuple(map(int, value)))

        return list(map(one, self.inputs, values))

    def bind(self, inputs: Sequence[Described], types: Types = None) -> Bound:
        """The inputs decide the `types`, unless those are given."""
        program = self.program(types or self.types(inputs))
        arguments.check_dtypes(program, inputs)
        scalars = (_size_value(program, name, inputs[self.inputs.index(name)]) for name in program.scalar_sizes)
        key = program, tuple(each.shape for each in inputs), tuple(scalars)
        if len(self._bound) > _MAX_BINDINGS:
            self._bound = {}
        return self._bound.get(key) or self._bound.setdefault(key, bind(*key, self.dynamic(program)))

    def types(self, inputs: Sequence[Described]) -> Types:
        return None if self.declared else tuple(map(self._input_type, self.inputs, inputs))

    def guessed_types(self) -> Types:
        """The types of a call on shape tuples that fit the subscripts."""
        return self.types([Placeholder((1,) * guessed_rank(self.function, name)) for name in self.inputs])

    def program(self, types: Types) -> Program:
        return self._programs.get(types) or self._programs.setdefault(types, with_pairs(check(self.function, types)))

    def respelled(self, program: Program, function: syntax.Function) -> Program:
        """`function`, checked with the types that selected `program`."""
        types = next(types for types, each in self._programs.items() if each is program)
        return with_pairs(check(function, types, warn=False))

    def _input_type(self, name: str, given: Described) -> InputType:
        if (dtype := self.function.declared_dtypes.get(name)) and (not given.shape or isinstance(given, Placeholder)):
            return InputType(dtype, len(given.shape))
        if not isinstance(given, Placeholder):
            return arguments.input_type(given)
        dtype = given.dtype or (DType.INT32 if is_position(self.function, name) else DType.FLOAT32)
        return InputType(dtype, len(given.shape), given.is_number)


def is_position(function: syntax.Function, name: str, callers: tuple[int, ...] = ()) -> bool:
    """Whether an input stands in a subscript or a range, here or in a callee, and so must hold integers."""
    statements, tensors = function.statements, function.written_names | {each.name.text for each in function.inputs}
    nodes = walk(expr for statement in statements for expr in statement.expressions)
    places = [operand for node in nodes if node.text in tensors for operand in node.operands]
    for statement in statements:
        ranges = (each for each in statement.clauses if isinstance(each, syntax.InClause))
        places += [*statement.subscripts, *(end for each in ranges for end in (each.lo, each.hi))]
        if (callee := function.callee_of(statement)) and id(function) not in callers:
            for argument, parameter in zip(statement.value.operands, callee.inputs, strict=False):
                if argument.text == name and is_position(callee, parameter.name.text, (*callers, id(function))):
                    return True
    bare = walk(places, lambda node: node.operands if isinstance(node, syntax.Operator) else ())
    return any(node.text == name for node in bare)


def _size_value(program: Program, name: str, given: Described) -> int:
    if isinstance(given, Placeholder) or given.shape:
        fix = "pass a Python int"
        raise program.declarations[name].error(f"'{name}' acts as a size, so it needs one value", fix, ArgumentError)
    value = given.value if isinstance(given, Scalar) else to_host(given).item()
    return int(scalar_value(name, value, program.tensors[name].dtype))


def program_text(function: syntax.Function) -> str:
    """After that of all that it calls. Functions from different texts are told apart by a suffix where they clash."""
    names = {(name, own_text(callee), callee.fingerprint): name for name, callee in function.callees.items()}
    texts: dict[str, str] = {}

    def text_of(caller: syntax.Definition) -> str:
        text = own_text(caller)
        for name, callee in caller.callees.items():
            if (key := (name, own_text(callee), callee.fingerprint)) not in names:
                taken = {*names.values(), function.name}
                names[key] = unused(name, taken | set(re.findall(r"\w+", text))) if name in taken else name
            if (new := names[key]) not in texts:
                own, is_short = text_of(callee), isinstance(callee, syntax.Function) and callee.short_form
                texts[new] = (
                    textwrap.indent(f"{new}:\n{own}", "# ")
                    if is_short
                    else re.sub(r"(?<=def)\s+\w+", f" {new}", own, count=1)
                )
            text = re.sub(rf"\b{name}(?=\s*\()", new, text)
        return text

    last = text_of(function)
    return "\n\n".join([*texts.values(), last])


def own_text(function: syntax.Definition) -> str:
    span, is_short = function.span, isinstance(function, syntax.Function) and function.short_form
    column = span.start - span.source.text.rfind("\n", 0, span.start) - 1
    first, _, rest = span.source.text[span.start : span.end].partition("\n")
    if is_short or not column:
        return f"{first}\n{textwrap.dedent(rest) if is_short else rest}".rstrip()
    return textwrap.dedent(" " * column + f"{first}\n{rest}").strip()


def as_given(bound: Bound, name: str, values: Array) -> Array:
    """A tensor's values as a caller has them, with the parts of complex ones joined."""
    if name not in bound.program.pairs:
        return values
    return np.ascontiguousarray(values).view(bound.array_type(name)[1].numpy)[..., 0]


def host_values(bound: Bound, inputs: Sequence[Described], names: Container[str]) -> dict[str, Array]:
    """The values of the named inputs, as NumPy arrays, with complex ones in parts. Placeholders have none."""

    def value(name: str, argument: Argument) -> Array:
        if isinstance(argument := arguments.in_memory_if_complex(bound, name, argument), View):
            return to_host(argument.in_parts())
        return np.array(scalar_value(name, argument.value, bound.dtype(name)), bound.dtype(name).numpy)

    pairs = zip(bound.program.inputs, inputs, strict=True)
    return {name: value(name, each) for name, each in pairs if name in names and not isinstance(each, Placeholder)}
