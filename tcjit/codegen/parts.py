"""The rival ways to compute one stretch of a program."""

from collections.abc import Collection, Container
from dataclasses import dataclass

from tcjit.codegen.schedule import Family


@dataclass(frozen=True)
class Way:
    """Families whose kernels are launched one after another."""

    families: tuple[Family, ...]
    is_fused: bool = False
    uses_tensor_cores: bool = False
    is_fallback: bool = False  # another way is far better, so only a pin or a stored winner selects this one

    @property
    def names(self) -> set[str]:
        return {family.name for family in self.families}


@dataclass(frozen=True)
class Part:
    ways: tuple[Way, ...]

    @property
    def families(self) -> tuple[Family, ...]:
        return tuple(dict.fromkeys(family for way in self.ways for family in way.families))

    def in_use(self, choice: Container[str]) -> tuple[Family, ...]:
        chosen = (way for way in self.ways if all(name in choice for name in way.names))
        return next(chosen, self.ways[0]).families

    def allowed(self, pinned: Collection[str], fuse: bool | None, tensor_cores: bool | None) -> list[Way]:
        """The ways that agree with the two switches where any does, and then have the most `pinned` families."""
        ways = [way for way in self.ways if tensor_cores in (None, way.uses_tensor_cores)] or list(self.ways)
        ways = [way for way in ways if fuse in (None, way.is_fused)] or ways

        def fit(way: Way) -> tuple[bool, int]:
            named = way.names.intersection(pinned)
            return way.is_fused and named == way.names, len(named)

        best = max(map(fit, ways))
        return [way for way in ways if fit(way) == best]


def rivals(ways: Collection[Way]) -> list[Way]:
    """Those worth comparing. No two share a family, so that each family has one search and one context."""
    found: list[Way] = []
    for way in [way for way in ways if not way.is_fallback] or ways:
        if all(way.names.isdisjoint(other.names) for other in found):
            found.append(way)
    return found
