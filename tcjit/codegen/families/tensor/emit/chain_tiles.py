"""A chain's operands in shared memory."""

from dataclasses import replace
from math import gcd

from tcjit.codegen.families.tensor.emit.block_shape import BlockShape
from tcjit.codegen.families.tensor.emit.swizzle import SwizzledTile
from tcjit.codegen.families.tensor.match.chain import Chain
from tcjit.codegen.families.tensor.match.operands import Operand, axes_in
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.statements import KernelBuilder


class ChainTiles:
    """`lefts`, `rights` and `seconds` are what is copied, and `of` has the tile that each operand is read from.

    A first product's right operand is `lent` the tile of a second's that has the same elements, transposed. So it is
    in a gradient, and where the values are part of the keys.
    """

    def __init__(self, builder: KernelBuilder, chain: Chain, shape: BlockShape, width: int) -> None:
        """If one step covers the depth, the left operands are the same in all steps, and stay."""
        is_one_step, share = chain.depth.extent <= shape.depth, width // shape.column_warps
        self.second_slots = 2 if shape.is_specialised and not is_one_step else shape.stages
        self.of: dict[Operand, SwizzledTile] = {}
        self.lent: set[Operand] = set()

        def declare(operand: Operand, lines: int, depth: int, slots: int, share: int) -> SwizzledTile:
            self.of[operand] = SwizzledTile.declare(builder, operand, lines, depth, slots, share)
            return self.of[operand]

        left_slots, left_share = 1 if is_one_step else shape.stages, 64 if shape.uses_wgmma else shape.rows
        lefts = dict.fromkeys(piece for each in chain.products for piece in each.lefts)
        self.lefts = [declare(each, shape.rows, shape.depth, left_slots, left_share) for each in lefts]
        rights = dict.fromkeys(piece for each in chain.products for piece in each.rights)
        may_lend = chain.depth.length.lo == chain.depth.extent == shape.depth >= width
        self.seconds = []
        for second in dict.fromkeys(piece for each in chain.seconds for piece in each.rights):
            both = ((each, whole) for each in rights if each not in self.lent and (whole := _holding(second, each)))
            if found := may_lend and next(both, None):
                tile = declare(found[1], shape.depth, shape.columns, self.second_slots, gcd(share, shape.depth))
                self.of |= {second: tile, found[0]: replace(tile, operand=found[0])}
                self.lent.add(found[0])
            else:
                tile = declare(second, width, shape.columns, self.second_slots, share)
            self.seconds.append(tile)
        own = (each for each in rights if each not in self.lent)
        self.rights = [declare(each, shape.columns, shape.depth, shape.stages, shape.columns) for each in own]


def _holding(second: Operand, right: Operand) -> Operand | None:
    """`right` transposed, if `second` is that, or its first lines."""
    lines, depth = second.lines.axes, right.depth.axes
    if not second.is_transposed or right.is_transposed or second.depth != right.lines or len(lines) != len(depth):
        return None
    is_prefix = list(map(al.length, lines[1:])) == list(map(al.length, depth[1:])) and lines[0].hi <= depth[0].hi
    if not is_prefix or axes_in([second.fault]) & set(lines):
        return None
    whole = replace(second, value=right.value, lines=right.depth, fault=al.maximum(second.fault, right.fault))
    is_same = al.substitute(second.value, dict(zip(lines, depth, strict=True))) is right.value
    return whole if is_same and whole.is_transposed else None
