"""Dynamic sizes: which of them vary, and over what, while one compiled kernel serves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tcjit.errors import ArgumentError
from tcjit.lang.program import Program
from tcjit.lang.sizes import LONGEST, Signed, Size
from tcjit.support.messages import suggest


@dataclass(frozen=True)
class Bucket:
    """`varying` has each size that is not fixed, in terms of those with `ranges`."""

    ranges: Mapping[str, range] = field(default_factory=dict)
    varying: Mapping[str, Size] = field(default_factory=dict)

    def moves(self, size: Size) -> bool:
        return not size.names.isdisjoint(self.varying)


class Dynamic:
    """The sizes of a program that were named in `dynamic=`, and those that have to be equal to them."""

    def __init__(self, program: Program, names: Sequence[str]) -> None:
        named = {size for name in names for size in _sizes_named(program, name)}
        equal = _in_fewest_sizes(program) if named else {}
        leaders = {leader for name in named for leader in equal[name].names}
        self.sizes = {name: size for name, size in equal.items() if not size.names.isdisjoint(leaders)}

    def bucket(self, sizes: Mapping[str, int]) -> Bucket:
        """Up to 2, a size is alone in its bucket, and so is fixed."""
        leaders = [name for name, size in self.sizes.items() if str(size) == name and 2 < sizes[name] <= LONGEST]
        tops = {name: 1 << (sizes[name] - 1).bit_length() for name in leaders}
        ranges = {name: range(top // 2 + 1, min(top, LONGEST) + 1) for name, top in tops.items()}
        return Bucket(ranges, {name: size for name, size in self.sizes.items() if not size.names.isdisjoint(ranges)})


def _in_fewest_sizes(program: Program) -> dict[str, Size]:
    """Each size, in terms of others where the short form needs equal lengths."""
    lengths = {name: Size.of(name) for name in program.size_names if name not in program.scalar_sizes}
    found = lengths | {name: Size.of(Signed(name)) for name in program.scalar_sizes}
    for rule in (rule for rule in program.rules if rule.equates):
        sides = [side.substitute(found) for side in rule.values]
        for known, other in (sides, sides[::-1]):
            if lengths.get(name := str(other)) == other and name not in known.names:
                found = {each: size.substitute({name: known}) for each, size in found.items()}
                break
    return found


def _sizes_named(program: Program, name: str) -> frozenset[str]:
    """A dimension of an input, such as `x.0`, stands for its size in a whole `def` too."""
    if name in program.size_names:
        return frozenset([name])
    tensor, _, dim = name.partition(".")
    box = program.tensors[tensor].box if tensor in program.inputs else ()
    if dim.isdecimal() and int(dim) < len(box) and box[int(dim)].hi.names:
        return box[int(dim)].hi.names
    hint = suggest(name, program.size_names) or f"its sizes are {', '.join(program.size_names) or 'all literals'}"
    raise ArgumentError(f"dynamic=: {program.name} has no size '{name}'; {hint}")
