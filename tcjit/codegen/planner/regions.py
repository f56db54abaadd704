"""The alternatives for computing one region of a program."""

from collections.abc import Collection, Container
from dataclasses import dataclass

from tcjit.codegen.schedule import Family


@dataclass(frozen=True)
class Alternative:
    """Families whose kernels are launched one after another."""

    families: tuple[Family, ...]
    is_fused: bool | None = False  # None if only in part
    uses_tensor_cores: bool = False
    is_fallback: bool = False  # another is far better, so only a pin or a stored winner selects this one
    may_overlap: bool = False  # it is worth comparing even with one that has some of its families

    @property
    def names(self) -> set[str]:
        return {family.name for family in self.families}


@dataclass(frozen=True)
class Region:
    """Statements that are computed together, by one of the alternatives."""

    alternatives: tuple[Alternative, ...]

    @property
    def families(self) -> tuple[Family, ...]:
        return tuple(dict.fromkeys(family for each in self.alternatives for family in each.families))

    def in_use(self, choice: Container[str]) -> tuple[Family, ...]:
        chosen = (each for each in self.alternatives if all(name in choice for name in each.names))
        return next(chosen, self.alternatives[0]).families

    def allowed(self, pinned: Collection[str], fuse: bool | None, tensor_cores: bool | None) -> list[Alternative]:
        """Those that agree with the two switches where any does, and then have the most `pinned` families."""
        offered = list(self.alternatives)
        offered = [each for each in offered if tensor_cores in (None, each.uses_tensor_cores)] or offered
        offered = [each for each in offered if fuse in (None, each.is_fused)] or offered

        def fit(each: Alternative) -> tuple[bool, int]:
            named = each.names.intersection(pinned)
            return bool(each.is_fused) and named == each.names, len(named)

        best = max(map(fit, offered))
        return [each for each in offered if fit(each) == best]


def comparable(offered: Collection[Alternative]) -> list[Alternative]:
    """Those worth comparing. Of two that share a family, the first is as a rule the better."""
    found: list[Alternative] = []
    for each in [each for each in offered if not each.is_fallback] or offered:
        if each.may_overlap or all(each.names.isdisjoint(other.names) for other in found):
            found.append(each)
    return found
