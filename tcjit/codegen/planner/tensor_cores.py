"""Offering tensor-core kernels beside the other alternatives."""

from collections.abc import Sequence

from tcjit.codegen.families.tensor.chain import ChainFamily
from tcjit.codegen.families.tensor.emit.block_shape import has_tensor_cores
from tcjit.codegen.families.tensor.match.contraction import LARGEST_POOL, is_asked_for
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.inlining import reductions
from tcjit.codegen.fusion.stages import whole_stage
from tcjit.codegen.planner.chains import Chained, chains_in
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.products import Offer, is_decisive, is_worthwhile, offer_for
from tcjit.codegen.planner.regions import Alternative, Region, beside, joined
from tcjit.codegen.planner.stored import StoredProductFamily
from tcjit.codegen.planner.totals import row_by_row
from tcjit.codegen.schedule import Family

_NARROWEST_ROW = 16  # columns of a chain's smallest tile, which a pooling would leave mostly empty


def with_tensor_cores(regions: Sequence[Region], launches: Sequence[LaunchGroup], context: Context) -> list[Region]:
    """Each region computes the launch group beside it, and its first alternative has a family for each group."""
    return _Planner(regions, launches, context).regions() if has_tensor_cores(context.device) else list(regions)


def group_offer(group: Group, context: Context) -> Offer | None:
    if (
        group.scatter
        or not has_tensor_cores(context.device)
        or not any(reductions(output.value) for output in group.outputs)
    ):
        return None
    offer = offer_for(whole_stage(group, context.texts, context.layouts), context)
    return offer or row_by_row(group, context)


class _Planner:
    def __init__(self, regions: Sequence[Region], launches: Sequence[LaunchGroup], context: Context) -> None:
        self.plain_regions, self.context = regions, context
        self.groups = [group for launch in launches for group in launch.groups]
        self.region_of = [number for number, launch in enumerate(launches) for _ in launch.groups]
        self.plain = [family for region in regions for family in region.alternatives[0].families]
        self.offers = {at: offer for at, group in enumerate(self.groups) if (offer := group_offer(group, context))}

    def _members(self, first_region: int, last_region: int) -> list[int]:
        return [at for at, number in enumerate(self.region_of) if first_region <= number <= last_region]

    def _families(self, at: int, is_worthwhile: bool) -> tuple[Family, ...]:
        """An alternative that is worthwhile leaves out the offers that are not."""
        offer = self.offers.get(at)
        return offer.families if offer and (offer.is_worthwhile or not is_worthwhile) else (self.plain[at],)

    def _with_offers(self, number: int) -> Region:
        region, members = self.plain_regions[number], self._members(number, number)
        region = Region((*region.alternatives, *filter(None, map(self._storing, region.alternatives))))
        offers = [self.offers[at] for at in members if at in self.offers]
        if not offers:
            return region
        pays = any(offer.is_worthwhile for offer in offers)
        families = tuple(family for at in members for family in self._families(at, pays))
        option = Alternative(families, uses_tensor_cores=True, is_fallback=not pays)
        return beside(option, region.alternatives, any(offer.is_decisive for offer in offers))

    def _storing(self, plain: Alternative) -> Alternative | None:
        """One that stores a product under a reduction, with that product on the tensor cores."""
        own = (each for each in plain.families if isinstance(each, StoredProductFamily))
        offers: dict[Family, Offer] = {each: found for each in own if (found := offer_for(each.whole, self.context))}
        if not offers:
            return None
        families = (new for each in plain.families for new in (offers[each].families if each in offers else [each]))
        pays = any(offer.is_worthwhile for offer in offers.values())
        return Alternative(tuple(families), uses_tensor_cores=True, is_fallback=not pays, may_overlap=True)

    def regions(self) -> list[Region]:
        """Chains join the regions that they cross into one."""
        spans: list[tuple[int, int, Chained]] = []
        for chained in chains_in(self.groups, self.context, group_offer):
            first, last = self.region_of[min(chained)], self.region_of[max(chained)]
            if spans and first <= spans[-1][1]:
                first, earlier_last, earlier = spans.pop()
                last, chained = max(last, earlier_last), earlier | chained
            spans.append((first, last, chained))
        regions = [self._with_offers(number) for number in range(len(self.plain_regions))]
        for first, last, chained in reversed(spans):
            regions[first : last + 1] = [self._joined(regions[first : last + 1], self._members(first, last), chained)]
        return regions

    def _joined(self, regions: Sequence[Region], members: Sequence[int], chained: Chained) -> Region:
        chains = [each for each in chained.values() if isinstance(each, ChainFamily)]
        pays = any(map(self._pays, chains))
        own = {at: x.families if isinstance(x, Offer) else (x,) if x else () for at, x in chained.items()}
        fused = Alternative(
            tuple(each for at in members for each in own.get(at, self._families(at, pays))),
            is_fused=True,
            uses_tensor_cores=True,
            is_fallback=not pays,
            has_poor_chain=not pays,
            unstored=frozenset(x.tensor for at in own if not own[at] for x in self.groups[at].outputs),
        )
        return beside(fused, joined(regions), any(map(self._is_decisive, chains)))

    def _pays(self, family: ChainFamily) -> bool:
        chain = family.contraction
        is_padding = chain.columns.extent < _NARROWEST_ROW and not chain.seconds and not is_asked_for(chain)
        return is_worthwhile(chain, self.context.device) and not is_padding

    def _is_decisive(self, family: ChainFamily) -> bool:
        """Only if the other alternatives would store more than the chain reads and writes."""
        chain, device = family.contraction, self.context.device
        is_pool = chain.columns.extent <= LARGEST_POOL  # a product's own kernel can reduce over so few
        return (
            family.saves_memory and not is_pool and (is_asked_for(chain) or is_decisive(chain, device, is_fused=True))
        )
