"""Offering gathers beside affine scatters, and stages in phases beside those that sum over zeros."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from tcjit.codegen.families.prepared import PreparedFamily
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.fusion.gathers import as_epilogue, as_gather
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.phases import Phased, Shapes, in_phases
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.epilogues import sole_reader
from tcjit.codegen.planner.products import Offer, offer_for
from tcjit.codegen.planner.regions import Alternative, Region, comparable, joined
from tcjit.codegen.planner.tensor_cores import group_offer
from tcjit.codegen.schedule import Family

_MOST_WASTE = 8  # terms after a rewrite for each one before, counting those that only fill out a phase
_MOST_DECISIVE_WASTE = 4
_DECISIVE_SAVING, _DECISIVE_WORK, _DECISIVE_DEPTH = 1.9, 1 << 24, 32
_MAX_ALTERNATIVES = 64  # of regions that are joined


@dataclass(frozen=True)
class _Rewrite:
    """`phased` takes the place of the last of some groups, and the others are not needed."""

    replaced: tuple[Group, ...]
    phased: Phased

    @property
    def waste(self) -> float:
        return self.phased.work / sum(each.work for each in self.replaced)

    @property
    def saves_much(self) -> bool:
        is_large = self.phased.work >= _DECISIVE_WORK and self.phased.depth >= _DECISIVE_DEPTH
        return is_large and self.waste * _DECISIVE_SAVING <= 1


def with_phases(
    regions: Sequence[Region],
    plain: Sequence[Region],
    launches: Sequence[LaunchGroup],
    shapes: Shapes,
    context: Context,
) -> list[Region]:
    """Each of `plain` computes the launch group beside it. Regions that a rewrite crosses are joined into one."""
    groups = [group for launch in launches for group in launch.groups]
    rewrites = [each for each in _rewrites(groups, shapes, context) if each.waste <= _MOST_WASTE]
    if not rewrites:
        return list(regions)
    families = dict(zip(groups, (each for region in plain for each in region.alternatives[0].families), strict=True))
    found = list(regions)
    for span, own in reversed(_spans(regions, families, rewrites)):
        parts = regions[span.start : span.stop]
        members = {group: each for group, each in families.items() if any(each in part.families for part in parts)}
        found[span.start : span.stop] = [_offering(joined(parts), members, own, context)]
    return found


def _rewrites(groups: Sequence[Group], shapes: Shapes, context: Context) -> Iterator[_Rewrite]:
    for group in groups:
        if group.scatter:
            yield from _gathering(group, groups, shapes, context)
        elif phased := in_phases(f"{group.name}.phases", group, shapes):
            yield _Rewrite((group,), phased)


def _gathering(scatter: Group, groups: Sequence[Group], shapes: Shapes, context: Context) -> Iterator[_Rewrite]:
    """The gather does the work of the target's filling too, and of its only reader if that is an epilogue."""
    target = scatter.outputs[0].written
    if not (fills := [(group, each) for group in groups for each in group.outputs if each.tensor == target]):
        return
    [(filling, fill)] = fills
    if not (gather := as_gather(fill, scatter.outputs[0])):
        return
    replaced, group = [*[filling] * (len(filling.outputs) == 1), scatter], Group((gather,))
    if (reader := sole_reader(target, groups, context)) and (fused := as_epilogue(reader, gather)):
        replaced, group = [*replaced, reader], fused
    name = f"{group.name}.gather"
    yield _Rewrite(tuple(replaced), in_phases(name, group, shapes) or Phased.unsplit(name, group))


def _spans(
    regions: Sequence[Region], families: Mapping[Group, Family], rewrites: Sequence[_Rewrite]
) -> list[tuple[range, list[_Rewrite]]]:
    """Runs of regions that do not overlap, each with its rewrites. A chain that has no rival is left as it is."""
    places = {
        group: at for at, region in enumerate(regions) for group in families if families[group] in region.families
    }
    found: list[tuple[range, list[_Rewrite]]] = []
    for rewrite in sorted(rewrites, key=lambda each: places[each.replaced[0]]):
        span, own = range(places[rewrite.replaced[0]], places[rewrite.replaced[-1]] + 1), [rewrite]
        if any(all(map(_is_chain, comparable(regions[at].alternatives))) for at in span):
            continue
        if found and span.start < found[-1][0].stop:
            earlier, others = found.pop()
            span, own = range(earlier.start, max(earlier.stop, span.stop)), [*others, rewrite]
        if prod(len(regions[at].alternatives) for at in span) <= _MAX_ALTERNATIVES:
            found.append((span, own))
    return found


def _is_chain(alternative: Alternative) -> bool:
    return bool(alternative.is_fused) and alternative.uses_tensor_cores


def _offering(
    old: Sequence[Alternative], members: Mapping[Group, Family], rewrites: Sequence[_Rewrite], context: Context
) -> Region:
    """The new alternatives go first, since a pin that names no kernel is for the last one that has its knob."""
    tiled = {group: [family] for group, family in members.items()}
    offers: dict[Group, Offer | None] = {}
    beats_all = False
    for rewrite in rewrites:
        *dropped, last = rewrite.replaced
        *first, nested = rewrite.phased.with_outer_guards().stages(context.texts, context.layouts)
        offer = offer_for(rewrite.phased.stages(context.texts, context.layouts)[-1], context)
        tiled |= {group: [] for group in dropped} | {last: _after(first, [TiledFamily(nested, context.device)])}
        offers |= dict.fromkeys(dropped)
        offers[last] = offer and replace(offer, families=tuple(_after(first, offer.families)))
        beats_all |= offer is not None and _is_certain_to_win(offer, rewrite, context)
    offers |= {group: group_offer(group, context) for group in members if group not in offers}
    is_decided = any(offer and offer.is_decisive for offer in offers.values())
    new = [Alternative(tuple(each for own in tiled.values() for each in own), is_fallback=is_decided, may_overlap=True)]
    if made := {group: offer for group, offer in offers.items() if offer}:
        paying = {group: offer for group, offer in made.items() if offer.is_worthwhile}
        chosen = tiled | {group: list(offer.families) for group, offer in (paying or made).items()}
        known = {family.name: family for each in old for family in each.families}
        families = tuple(known.get(each.name, each) for own in chosen.values() for each in own)
        new.insert(0, Alternative(families, uses_tensor_cores=True, is_fallback=not paying, may_overlap=True))
    beats_plain = is_decided or any(each.saves_much for each in rewrites)

    def is_beaten(each: Alternative) -> bool:
        return not _is_chain(each) and (beats_all or (beats_plain and not each.uses_tensor_cores))

    return Region((*new, *(replace(each, is_fallback=each.is_fallback or is_beaten(each)) for each in old)))


def _is_certain_to_win(offer: Offer, rewrite: _Rewrite, context: Context) -> bool:
    """Over the groups as written, with or without tensor cores."""
    if rewrite.saves_much:
        return offer.is_worthwhile
    is_rivalled = any(group_offer(group, context) for group in rewrite.replaced)
    return offer.is_decisive and rewrite.waste <= _MOST_DECISIVE_WASTE and not is_rivalled


def _after(first: Sequence[Stage], families: Sequence[Family]) -> list[Family]:
    return [PreparedFamily(first, families[0]), *families[1:]] if first else list(families)
