"""Reading SASS, to check what the assembler made of asynchronous products."""

import re
import subprocess
from importlib import metadata

import pytest

PRODUCT = re.compile(r"[HQI]GMMA\.64x(\d+)x\S+ R(\d+)")


def disassembled(cubin, folder):
    files = (file for each in metadata.distributions(name="nvidia-cuda-nvdisasm") for file in each.files)
    if not (tool := next((file.locate() for file in files if file.name == "nvdisasm"), None)):
        pytest.skip("it needs nvdisasm")
    (folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.check_output([tool, "-c", folder / "kernel.cubin"], text=True)


def early_uses(sass):
    """The instructions that, on some path, touch the sums of a `wgmma` that has not been waited for."""
    code, labels = [], {}
    for label, instruction in re.findall(r"(?m)^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", sass):
        labels[label] = len(code)
        code += [instruction] if instruction else []
    found, seen = set(), set()
    pending = [(at, (frozenset(),)) for at, text in enumerate(code) if "GMMA" in text]
    while pending:
        at, groups = state = pending.pop()  # the registers of each group in flight, the last of which is still open
        if state in seen:
            continue
        seen.add(state)
        if "GMMA" in (text := code[at]):
            columns, first = map(int, product.groups()) if (product := PRODUCT.search(text)) else (0, 0)
            groups = (*groups[:-1], groups[-1] | set(range(first, first + columns // 2)))
            groups = (*groups, frozenset())[-4:] if "gsb0" in text else groups
        elif wait := re.search(r"DEPBAR.LE gsb0, 0x(\d)", text):
            groups = groups[-1 - int(wait[1]) :]
        elif any(int(each) in group for each in re.findall(r"\bR(\d+)", text) for group in groups):
            found.add(text)
        if any(groups):
            pending += [(labels[each], groups) for each in re.findall(r"BRA.*(\.L_\w+)", text)]
            pending += [] if re.match(r"EXIT|RET|BRA `", text) else [(at + 1, groups)]
    return found
