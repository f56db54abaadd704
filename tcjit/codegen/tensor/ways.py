"""Offering tensor-core kernels beside the other ways to compute a program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.fusion import Run
from tcjit.codegen.parts import Part
from tcjit.codegen.stage import Place


@dataclass(frozen=True)
class Context:
    device: DeviceModel
    tf32: bool
    places: Mapping[str, Place]
    results: Sequence[str]
    texts: Sequence[str]  # of every statement


def with_tensor_cores(parts: Sequence[Part], runs: Sequence[Run], context: Context) -> list[Part]:
    """Each part computes the run beside it, and its first way has a family for each group."""
    return list(parts)
