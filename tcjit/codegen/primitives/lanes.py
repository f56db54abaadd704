"""Vectors as a Numba type, and running code that was written for one number on all of a vector's lanes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = types.unliteral(dtype), count
        super().__init__(f"{self.dtype}x{count}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def element_type(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Vector) else kind


def lane_count(kinds: Sequence[Any]) -> int:
    """0 if none of them is a vector."""
    return next((kind.count for kind in kinds if isinstance(kind, Vector)), 0)


def shuffled(builder: ir.IRBuilder, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector.type(ir.Undefined), ir.VectorType(_I32, len(lanes))(list(lanes)))


def splat(builder: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    if isinstance(value, ir.Constant):
        return ir.VectorType(value.type, count)([value] * count)
    return shuffled(builder, gathered(builder, [value]), [0] * count)


def gathered(builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
    vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, _I32(lane))
    return vector


def lanes_of(builder: ir.IRBuilder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_element(vector, _I32(lane)) for lane in range(vector.type.count)]


@dataclass(frozen=True)
class _Lane:
    """A vector that passes for one of its elements."""

    vector: ir.Value

    @property
    def type(self) -> ir.Type:
        return self.vector.type.element


class _Lanewise:
    """Passes for an IRBuilder, and makes a vector instruction wherever an operand is a vector."""

    def __init__(self, builder: ir.IRBuilder, count: int) -> None:
        self._builder, self._count, self.module = builder, count, builder.module

    def widened(self, operand: Any) -> Any:
        if isinstance(operand, _Lane):
            return operand.vector
        if isinstance(operand, ir.Type):
            return ir.VectorType(operand, self._count)
        return splat(self._builder, operand, self._count) if isinstance(operand, ir.Value) else operand

    def __getattr__(self, instruction: str) -> Callable[..., Any]:
        method = getattr(self._builder, instruction)
        return lambda *operands: _Lane(method(*map(self.widened, operands))) if _varies(operands) else method(*operands)

    def call(self, function: ir.Function, operands: Sequence[Any]) -> Any:
        """LLVM's own functions take vectors. A library's is called for each lane."""
        builder = self._builder
        if not _varies(operands):
            return builder.call(function, operands)
        vectors = list(map(self.widened, operands))
        if not function.name.startswith("llvm."):
            each_lane = zip(*(lanes_of(builder, vector) for vector in vectors), strict=True)
            return _Lane(gathered(builder, [builder.call(function, each) for each in each_lane]))
        stem, _, element = function.name.rpartition(".")
        name = f"{stem}.v{self._count}{element}"
        signature = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
        return _Lane(builder.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), vectors))


def _varies(operands: Sequence[Any]) -> bool:
    return any(isinstance(operand, _Lane) for operand in operands)


def lifted(
    kinds: Sequence[Any], typing: Callable[..., Any], emit: Callable[..., Any]
) -> tuple[Any, Callable[..., Any]]:
    """The signature and the code of a primitive for numbers, when some of its arguments are vectors."""
    count, scalar = lane_count(kinds), typing(*map(element_type, kinds))
    taken = (given if isinstance(given, Vector) else wanted for given, wanted in zip(kinds, scalar.args, strict=True))

    def emit_lanewise(builder: ir.IRBuilder, _: Any, *values: ir.Value) -> ir.Value:
        lanewise = _Lanewise(builder, count)
        operands = (_Lane(value) if isinstance(value.type, ir.VectorType) else value for value in values)
        return lanewise.widened(emit(lanewise, scalar, *operands))

    return Vector(scalar.return_type, count)(*taken), emit_lanewise
