"""The order in which blocks take tiles."""

from tcjit.codegen import algebra as al
from tcjit.codegen.expr import Expr


def banded(number: Expr, down: Expr, across: Expr, band: int) -> tuple[Expr, Expr]:
    """The row and column of a tile. Tiles go down a band of rows before they go across; the last may be narrower."""
    band = min(band, down.hi)
    within, which = al.unflatten(number, (al.scale(across, band), al.ceil_quotient(down, band)))
    first = al.scale(which, band)
    height = al.const(band) if down.multiple % band == 0 else al.clamp(al.sub(down, first), 1, band)
    row, column = al.op("mod", within, height), al.op("div", within, height)
    return al.minimum(al.add(first, row), down.hi - 1), al.minimum(column, across.hi - 1)
