"""A call as JAX sees it: arrays, and one static description of all else.

Every input is an operand, except an integer that acts as a size. Unless 64-bit types are on, JAX cannot hold a value of
one, so that is *packed*: its operand has the same bytes as int32, with one more dimension.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tcjit.errors import ArgumentError
from tcjit.jit.comprehension import Described, Placeholder, Types
from tcjit.jit.function import JitFunction
from tcjit.lang.binding import Bound
from tcjit.lang.dtypes import DType
from tcjit.lang.program import Program
from tcjit.options.options import Options
from tcjit.runtime.arrays.libraries import require_wide_enough_jax
from tcjit.runtime.arrays.tracers import has_tracers, is_jax_array
from tcjit.runtime.arrays.transfer import to_host
from tcjit.runtime.call.arguments import Scalar, read_argument, scalar_value

_MAX_REMEMBERED = 1024


@dataclass(frozen=True, eq=False)
class Call:
    """Equal calls are one object, by which JAX finds what it has compiled."""

    function: JitFunction
    types: Types
    sizes: Mapping[str, int]  # of the integer inputs that act as sizes
    options: Options | None

    def __repr__(self) -> str:
        return self.function.name

    @property
    def program(self) -> Program:
        return self.function.parsed.program(self.types)

    @property
    def operands(self) -> list[str]:
        return [name for name in self.program.inputs if name not in self.sizes]

    def inputs(self, operands: Sequence[Any]) -> list[Any]:
        rest = iter(operands)
        return [self.sizes[name] if name in self.sizes else next(rest) for name in self.program.inputs]

    def described(self, operands: Sequence[Any]) -> list[Described]:
        """From the operands' types."""

        def one(name: str, value: Any) -> Described:
            if name in self.sizes:
                return Scalar(value)
            if not all(isinstance(length, int) for length in value.shape):
                raise ArgumentError(f"{self.function.name} needs fixed shapes, but '{name}' has {value.shape}")
            dtype = self.program.as_written(name).dtype
            return Placeholder(value.shape if value.dtype == dtype.numpy else value.shape[:-1], dtype)

        return list(map(one, self.program.inputs, self.inputs(operands)))

    def bind(self, operands: Sequence[Any]) -> Bound:
        return self.function.parsed.bind(self.described(operands), self.types)


def prepare(
    function: JitFunction, types: Types, inputs: Sequence[Any], options: Options | None
) -> tuple[Call, list[Any]]:
    """The call and its operands. The inputs are sizes, or else have the program's types, or are packed."""
    program = function.parsed.program(types)
    for name in program.results:
        require_wide_enough_jax(program.as_written(name).dtype, "turn on jax_enable_x64, or cast it in the program")
    given = dict(zip(program.inputs, inputs, strict=True))
    sizes = {name: _size(program, name, given.pop(name)) for name in program.scalar_sizes}
    known, key = function.compiler.recorded, (Call, types, *sizes.values(), options.key if options else None)
    if len(known) > _MAX_REMEMBERED:
        known.clear()
    call = known.get(key) or known.setdefault(
        key, Call(function, types, sizes, options and Options().updated_with(options))
    )
    # An integer may act as a size in a program, and not in its gradient.
    operands = [_constant(name, x, program.tensors[name].dtype) if type(x) is int else x for name, x in given.items()]
    return call, _placed_alike(operands)


def with_constants(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """A caller's inputs, as `prepare` takes them."""
    return [
        x if is_jax_array(x) or name in program.scalar_sizes else _constant(name, x, program.as_written(name).dtype)
        for name, x in zip(program.inputs, inputs, strict=True)
    ]


def can_hold(dtype: DType) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype.numpy) == dtype.numpy)


def traced_number(name: str, value: Any, dtype: DType) -> Any:
    """A Python number takes the declared type, even once JAX has traced it."""
    kinds = "fc" if dtype.is_complex else "f" if dtype.is_float else ""
    if value.dtype.kind not in f"biu{kinds}":
        raise ArgumentError(f"expected type {dtype} for '{name}', but got a traced number of type {value.dtype}")
    if can_hold(dtype):
        return value.astype(dtype.numpy)
    if dtype.is_float:
        fix = "turn on jax_enable_x64, or make the argument static"
        raise ArgumentError(f"'{name}' is {dtype}, but JAX has narrowed this number to {value.dtype}: {fix}")
    low = value.astype(np.int32)
    return jnp.stack([low, low >> 31 if value.dtype.kind == "i" else 0])


def _size(program: Program, name: str, value: Any) -> int:
    if has_tracers([value]):
        fix = "pass a Python int, with static_argnums if it is an argument of jax.jit"
        raise program.declarations[name].error(f"'{name}' acts as a size, so JAX cannot trace it", fix, ArgumentError)
    argument = read_argument(name, value)
    number = argument.value if isinstance(argument, Scalar) else to_host(argument).item()
    return int(scalar_value(name, number, program.tensors[name].dtype))


def _constant(name: str, value: Any, dtype: DType) -> Any:
    """A number, or another library's array."""
    if isinstance(argument := read_argument(name, value), Scalar):
        host = np.array(argument.value if dtype.is_complex else scalar_value(name, argument.value, dtype), dtype.numpy)
    else:
        host = np.array(to_host(argument), order="C")
    return host if can_hold(dtype) else host[..., None].view(np.int32)


def _placed_alike(operands: Sequence[Any]) -> list[Any]:
    """Every device computes the whole call. Under `shard_map`, that is its own, which differs if any operand does."""
    types = list(map(jax.typeof, operands))
    varying = frozenset[str]().union(*(each.mat.varying for each in types))

    def placed(operand: Any, own: Any) -> Any:
        if any(axis is not None for axis in own.sharding.spec):
            operand = jax.sharding.reshard(operand, own.sharding.update(spec=jax.P()))
        lacking = tuple(sorted(varying - own.mat.varying))
        return jax.lax.pcast(operand, lacking, to="varying") if lacking else operand

    return list(map(placed, operands, types))
