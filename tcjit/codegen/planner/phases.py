"""Offering gathers beside affine scatters, and stages in phases beside those that sum over zeros."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from tcjit.codegen.families.prepared import PreparedFamily
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.fusion.gathers import as_epilogue, as_gather
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.inlining import has_range_check, reductions
from tcjit.codegen.fusion.phases import Phased, Shapes, in_phases
from tcjit.codegen.fusion.stages import whole_stage
from tcjit.codegen.ir.stage import Stage
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.products import Offer, offer_for
from tcjit.codegen.planner.regions import Alternative, Region, comparable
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
        found[span.start : span.stop] = [_offering(_joined(parts), members, own, context)]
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
    filling, fill = next((group, each) for group in groups for each in group.outputs if each.tensor == target)
    if not (gather := as_gather(fill, scatter.outputs[0])) or has_range_check(gather.value):
        return
    replaced, group = [*[filling] * (len(filling.outputs) == 1), scatter], Group((gather,))
    readers = [each for each in groups if any(read.tensor == target for read in each.reads)]
    if len(readers) == 1 and target not in context.results:
        targets = {each.scatter.target for each in groups if each.scatter}
        if targets.isdisjoint(each.tensor for each in readers[0].outputs) and (
            fused := as_epilogue(readers[0], gather)
        ):
            replaced, group = [*replaced, *readers], fused
    name = f"{group.name}.gather"
    yield _Rewrite(tuple(replaced), in_phases(name, group, shapes) or Phased.unsplit(name, group))


def _spans(
    regions: Sequence[Region], families: Mapping[Group, Family], rewrites: Sequence[_Rewrite]
) -> list[tuple[range, list[_Rewrite]]]:
    """Runs of regions that do not overlap, each with its rewrites. A chain of products is left as it is."""
    places = {
        group: at for at, region in enumerate(regions) for group in families if families[group] in region.families
    }
    found: list[tuple[range, list[_Rewrite]]] = []
    for rewrite in sorted(rewrites, key=lambda each: places[each.replaced[0]]):
        span, own = range(places[rewrite.replaced[0]], places[rewrite.replaced[-1]] + 1), [rewrite]
        if any(each.is_fused and each.uses_tensor_cores for at in span for each in regions[at].alternatives):
            continue
        if found and span.start < found[-1][0].stop:
            earlier, others = found.pop()
            span, own = range(earlier.start, max(earlier.stop, span.stop)), [*others, rewrite]
        if prod(len(regions[at].alternatives) for at in span) <= _MAX_ALTERNATIVES:
            found.append((span, own))
    return found


def _joined(regions: Sequence[Region]) -> Iterator[Alternative]:
    for chosen in product(*(region.alternatives for region in regions)):
        pairs = list(zip(chosen, regions, strict=True))
        fused = {each.is_fused for each, region in pairs if any(other.is_fused for other in region.alternatives)}
        yield Alternative(
            tuple(family for each in chosen for family in each.families),
            fused.pop() if len(fused) == 1 else None if fused else False,
            any(each.uses_tensor_cores for each in chosen),
            any(each.is_fallback for each in chosen),
            may_overlap=all(each.is_fallback or each in comparable(region.alternatives) for each, region in pairs),
        )


def _offering(
    written: Iterator[Alternative], members: Mapping[Group, Family], rewrites: Sequence[_Rewrite], context: Context
) -> Region:
    """The new alternatives go first, since a pin that names no kernel is for the last one that has its knob."""
    old = list(written)
    known = {family.name: family for each in old for family in each.families}
    tiled = {group: [family] for group, family in members.items()}
    offers: dict[Group, Offer | None] = {}
    is_far_less_work = is_certain = False
    for rewrite in rewrites:
        *dropped, last = rewrite.replaced
        phased = rewrite.phased
        *first, stage = phased.with_outer_guards().stages(context.texts, context.layouts)
        tiled |= {group: [] for group in dropped} | {last: _after(first, [TiledFamily(stage, context.device)])}
        offer = offer_for(phased.stages(context.texts, context.layouts)[-1], context)
        offers |= dict.fromkeys(dropped)
        offers[last] = offer and replace(offer, families=tuple(_after(first, offer.families)))
        saves = rewrite.waste * _DECISIVE_SAVING <= 1
        is_far_less_work |= saves and phased.work >= _DECISIVE_WORK and phased.depth >= _DECISIVE_DEPTH
        if offer and offer.is_decisive and rewrite.waste <= _MOST_DECISIVE_WASTE:
            is_certain |= saves or not any(_offer(group, context) for group in rewrite.replaced)
    offers |= {group: _offer(group, context) for group in members if group not in offers}
    has_rival = any(offer and offer.is_decisive for offer in offers.values())
    new = [Alternative(tuple(each for own in tiled.values() for each in own), is_fallback=has_rival, may_overlap=True)]
    if any(offers.values()):
        chosen = tiled | {group: list(offer.families) for group, offer in offers.items() if offer}
        families = tuple(known.get(each.name, each) for own in chosen.values() for each in own)
        new.insert(0, Alternative(families, uses_tensor_cores=True, may_overlap=True))

    def is_beaten(each: Alternative) -> bool:
        return each.is_fallback or is_certain or (not each.uses_tensor_cores and (has_rival or is_far_less_work))

    return Region((*new, *(replace(each, is_fallback=is_beaten(each)) for each in old)))


def _offer(group: Group, context: Context) -> Offer | None:
    if group.scatter or not any(reductions(each.value) for each in group.outputs):
        return None
    return offer_for(whole_stage(group, context.texts, context.layouts), context)


def _after(first: Sequence[Stage], families: Sequence[Family]) -> list[Family]:
    return [PreparedFamily(first, families[0]), *families[1:]] if first else list(families)
