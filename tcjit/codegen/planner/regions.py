"""The alternatives for computing one region of a program."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

from tcjit.codegen.schedule import Family

_MAX_ALTERNATIVES = 64  # of regions that are joined


@dataclass(frozen=True)
class Alternative:
    """Families whose kernels are launched one after another."""

    families: tuple[Family, ...]
    is_fused: bool | None = False  # None if only in part
    uses_tensor_cores: bool = False
    is_fallback: bool = False  # another is far better, so only a pin or a stored winner selects this one
    may_overlap: bool = False  # it is worth comparing even with one that has some of its families
    least_instructions: int = 0  # that its threads are sure to run, which can spare the ranking of its seeds
    has_poor_chain: bool = False  # one that does not pay, so that `fuse` alone does not ask for it
    unstored: frozenset[str] = frozenset()  # the temporaries that its chains keep in registers

    @property
    def names(self) -> set[str]:
        return {family.name for family in self.families}


@dataclass(frozen=True)
class Region:
    """Statements that are computed together, by one of the alternatives."""

    alternatives: tuple[Alternative, ...]
    obstacle: str | None = None  # why a loop is not offered as one kernel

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
        if fuse and not tensor_cores:
            offered = [each for each in offered if not each.has_poor_chain or not each.names.isdisjoint(pinned)]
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


def beside(new: Alternative, old: Sequence[Alternative], is_decisive: bool) -> Region:
    """The old ones are compared as before, unless the new one is certain to win."""
    rivals = comparable(old)
    changed = (replace(x, is_fallback=x.is_fallback or is_decisive, may_overlap=x in rivals) for x in old)
    return Region((new, *changed))


def joined(regions: Sequence[Region]) -> list[Alternative]:
    """Ways to take one alternative of each region. However many there are, one has no tensor cores in any."""
    rivals = [comparable(region.alternatives) for region in regions]
    plain = tuple(next(each for each in region.alternatives if not each.uses_tensor_cores) for region in regions)
    every = [region.alternatives for region in regions]
    ways = [*islice(product(*every), _MAX_ALTERNATIVES), *islice(product(*rivals), _MAX_ALTERNATIVES), plain]
    found = []
    for chosen in dict.fromkeys(ways):
        fused = {each.is_fused for each, own in zip(chosen, every, strict=True) if any(x.is_fused for x in own)}
        found.append(
            Alternative(
                tuple(family for each in chosen for family in each.families),
                None if len(fused) > 1 else next(iter(fused), False),
                any(each.uses_tensor_cores for each in chosen),
                any(each.is_fallback for each in chosen),
                may_overlap=all(each.is_fallback or each in own for each, own in zip(chosen, rivals, strict=True)),
                least_instructions=sum(each.least_instructions for each in chosen),
                has_poor_chain=any(each.has_poor_chain for each in chosen),
            )
        )
    return found
