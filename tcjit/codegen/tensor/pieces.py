"""A chain whose second product is wider than a block: each block takes a piece of it, and repeats the first."""

from dataclasses import replace

from tcjit.codegen import algebra as al
from tcjit.codegen.integers import ceil_div, round_up
from tcjit.codegen.stage import Sweep, label
from tcjit.codegen.tensor.chain import Chain, as_chain
from tcjit.codegen.tensor.operands import Side
from tcjit.codegen.tensor.shape import LONGEST_SIDE
from tcjit.codegen.tiled.tiling import Tile


def in_pieces(epilogue: Sweep, outputs: Side, tf32: bool) -> Chain | None:
    """The chain of `epilogue`, with the longest of its `outputs` cut up. The pieces count as a batch."""
    axis = max(outputs.axes, key=lambda each: each.extent)
    if not (most := min(LONGEST_SIDE * axis.extent // outputs.extent, al.length(axis).lo)):
        return None
    width = min(round_up(ceil_div(axis.extent, ceil_div(axis.extent, most)), 8), most)
    tile, name = Tile(al.length(axis), 1, 1, width), label(axis.name)
    piece, inside = al.counter(f"{name}_piece@outputs", tile.count), al.counter(f"{name}@outputs", width)
    moved = epilogue.map(lambda value: al.substitute(value, {axis: al.add(tile.origin(piece), inside)}))
    is_new = al.compare("ge", inside, tile.repeated(piece))
    axes = (piece, *(inside if each is axis else each for each in epilogue.axes))
    writes = tuple(replace(each, condition=al.both(each.condition, is_new)) for each in moved.writes)
    if not (chain := as_chain(replace(moved, axes=axes, writes=writes), tf32)):
        return None
    narrow = Side(tuple(each for each in chain.outputs.axes if each is not piece))
    seconds = tuple(replace(each, right=replace(each.right, lines=narrow)) for each in chain.seconds)
    return replace(chain, outputs=narrow, seconds=seconds)
