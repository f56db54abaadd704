"""The things that Numba cannot be asked for, and that are changed in its PTX instead."""

import re

from tcjit.codegen.ir.statements import TENSOR_MAP_BYTES

# An approximation, and one Newton step wherever that stays finite. Quotients and roots that fit come out exact.
_REFINED = "testp.finite.f32 ok, r; setp.ne.and.f32 ok, e, 0f00000000, ok; selp.f32 {0}, r, q, ok; }}"
_START = "{{ .reg .f32 q, e, r; .reg .pred ok; "
_DIVIDE = (
    f"{_START}div.full.f32 q, {{1}}, {{2}}; neg.f32 e, q; fma.rn.f32 e, e, {{2}}, {{1}};"
    f" rcp.approx.ftz.f32 r, {{2}}; fma.rn.f32 r, r, e, q; {_REFINED}"
)
_ROOT = (
    f"{_START}sqrt.approx.f32 q, {{1}}; neg.f32 e, q; fma.rn.f32 e, e, q, {{1}};"
    f" div.approx.f32 r, e, q; fma.rn.f32 r, r, 0f3F000000, q; {_REFINED}"
)


def amended(ptx: str) -> str:
    ptx = _with_cluster(_with_tensor_maps(ptx))
    return _without_calls(ptx) if "wgmma" in ptx else ptx


def _with_cluster(ptx: str) -> str:
    """The size is the kernel's own, so an ordinary launch makes the clusters."""
    if not (size := re.search(r"// cluster of (\d+)", ptx)):
        return ptx
    return re.sub(
        r"\.entry \w+\([^)]*\)", rf"\g<0>\n.explicitcluster\n.reqnctapercluster {size[1]}, 1, 1", ptx, count=1
    )


def _with_tensor_maps(ptx: str) -> str:
    """Declares them as parameters whose address the kernel may take."""
    count = len(set(re.findall(r"mov\.b64 map, tensor_map_(\d+);", ptx)))
    declared = (f",\n\t.param .align 64 .b8 tensor_map_{number}[{TENSOR_MAP_BYTES}]" for number in range(count))
    return re.sub(r"(\.entry \w+\([^)]*?)(\s*\))", rf"\1{''.join(declared)}\2", ptx, count=1)


def _without_calls(ptx: str) -> str:
    """The assembler rounds a quotient or a root in a subroutine, and one call makes it wait for every `wgmma`."""

    def inline(found: re.Match[str]) -> str:
        name, (result, *operands) = found[1], found[2].split(", ")
        operands = ["0f3F800000", *operands] if name == "rcp" else operands
        return (_ROOT if name == "sqrt" else _DIVIDE).format(result, *operands)

    return re.sub(r"(?m)(?<=^\t)(div|rcp|sqrt)\.rn\.f32\s+([^;]+);", inline, ptx)
