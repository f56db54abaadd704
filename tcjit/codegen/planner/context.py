"""What the planner's offers need to know of a program and its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir.stage import TensorLayout


@dataclass(frozen=True)
class Context:
    device: DeviceModel
    tf32: bool
    layouts: Mapping[str, TensorLayout]
    results: Sequence[str]
    texts: Sequence[str]  # of every statement
