"""What the planner's offers need to know of a program and its device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.ir.stage import Temporary, TensorLayout, contiguous_strides, stored_type
from tcjit.codegen.translate.definitions import Definition


@dataclass(frozen=True)
class Context:
    device: DeviceModel
    tf32: bool
    layouts: Mapping[str, TensorLayout]
    results: Sequence[str]  # the tensors that must be written, whoever reads them here
    texts: Sequence[str]  # of every statement

    def storing(self, definitions: Sequence[Definition]) -> "Context":
        """With a place in the workspace for each of these."""
        layouts = {
            each.tensor: TensorLayout(
                Temporary.over(each.tensor, stored_type(each.value.dtype), each.axes).buffer,
                contiguous_strides([axis.extent for axis in each.axes]),
            )
            for each in definitions
        }
        return replace(self, layouts={**self.layouts, **layouts})
