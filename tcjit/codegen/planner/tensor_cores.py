"""Offering tensor-core kernels beside the other alternatives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product

from tcjit.codegen.device import DeviceModel
from tcjit.codegen.families.tensor.chain import ChainFamily
from tcjit.codegen.families.tensor.emit.block_shape import LONGEST_SIDE, has_tensor_cores
from tcjit.codegen.families.tensor.match.chain import Chain, as_chain
from tcjit.codegen.families.tensor.match.contraction import as_contraction
from tcjit.codegen.families.tensor.match.operands import Side
from tcjit.codegen.families.tensor.matmul import MatmulFamily
from tcjit.codegen.families.tiled.family import TiledFamily
from tcjit.codegen.families.tiled.tiling import AxisTile
from tcjit.codegen.fusion.grouping import Group, LaunchGroup
from tcjit.codegen.fusion.inlining import expand, reductions
from tcjit.codegen.fusion.stages import whole_stage, with_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.stage import Stage, Sweep, Temporary, TensorLayout, Write, label, stored_type
from tcjit.codegen.planner.regions import Alternative, Region
from tcjit.codegen.schedule import Family
from tcjit.codegen.translate.definitions import Definition
from tcjit.errors import ScheduleError
from tcjit.support.forking import cached_property
from tcjit.support.graph import walk
from tcjit.support.integers import ceil_div, round_up

_LONGEST_CHAIN = 12  # groups from the first product to the last
_MAX_NODES = 4000
_MAX_ALTERNATIVES = 64
_DECISIVE_WORK, _DECISIVE_SIDE = 1 << 28, 32  # from here on, no other family comes close


@dataclass(frozen=True)
class Context:
    device: DeviceModel
    tf32: bool
    layouts: Mapping[str, TensorLayout]
    results: Sequence[str]
    texts: Sequence[str]  # of every statement


@dataclass(frozen=True)
class Offer:
    """Tensor-core families for a stage."""

    families: tuple[Family, ...]
    is_decisive: bool


def with_tensor_cores(regions: Sequence[Region], launches: Sequence[LaunchGroup], context: Context) -> list[Region]:
    """Each region computes the launch group beside it, and its first alternative has a family for each group."""
    return _Planner(regions, launches, context).regions() if has_tensor_cores(context.device) else list(regions)


def offer_for(whole: Stage, context: Context) -> Offer | None:
    if not has_tensor_cores(context.device):
        return None
    stages = list(_one_contraction_each(whole, context.tf32))
    contractions = [as_contraction(stage, context.tf32) for stage in stages]
    families = tuple(
        MatmulFamily(f"{stage.name}.mma", stage.comments, found, context.device)
        if found
        else TiledFamily(stage, context.device)
        for stage, found in zip(stages, contractions, strict=True)
    )
    if not all(_can_run(family) for family, found in zip(families, contractions, strict=True) if found):
        return None
    products = [each for each in contractions if each]
    sides = [min(each.rows.extent, each.columns.extent) for each in products]
    work = sum(al.points(each.epilogue.axes) * each.depth.extent for each in products)
    return Offer(families, work >= _DECISIVE_WORK and max(sides) >= _DECISIVE_SIDE) if sides else None


class _Planner:
    def __init__(self, regions: Sequence[Region], launches: Sequence[LaunchGroup], context: Context) -> None:
        self.plain_regions, self.context = regions, context
        self.groups = [group for launch in launches for group in launch.groups]
        self.region_of = [number for number, launch in enumerate(launches) for _ in launch.groups]
        self.plain = [family for region in regions for family in region.alternatives[0].families]

    @cached_property
    def offers(self) -> dict[int, Offer]:
        found = {at: self._offer(group) for at, group in enumerate(self.groups) if not group.scatter}
        return {at: offer for at, offer in found.items() if offer}

    def _offer(self, group: Group) -> Offer | None:
        if not any(reductions(output.value) for output in group.outputs):
            return None
        return offer_for(whole_stage(group, self.context.texts, self.context.layouts), self.context)

    def _members(self, first_region: int, last_region: int) -> list[int]:
        return [at for at, number in enumerate(self.region_of) if first_region <= number <= last_region]

    def _families(self, at: int) -> tuple[Family, ...]:
        return self.offers[at].families if at in self.offers else (self.plain[at],)

    def _with_offers(self, number: int) -> Region:
        region, members = self.plain_regions[number], self._members(number, number)
        offers = [self.offers[at] for at in members if at in self.offers]
        if not offers:
            return region
        option = Alternative(tuple(family for at in members for family in self._families(at)), uses_tensor_cores=True)
        is_decided = any(offer.is_decisive for offer in offers)
        return Region((option, *(replace(each, is_fallback=is_decided) for each in region.alternatives)))

    def regions(self) -> list[Region]:
        """Chains join the regions that they cross into one."""
        spans: list[tuple[int, int, dict[int, ChainFamily | None]]] = []
        for chained in self._best_chains():
            first, last = self.region_of[min(chained)], self.region_of[max(chained)]
            if spans and first <= spans[-1][1]:
                first, earlier_last, earlier = spans.pop()
                last, chained = max(last, earlier_last), earlier | chained
            spans.append((first, last, chained))
        regions = [self._with_offers(number) for number in range(len(self.plain_regions))]
        for first, last, chained in reversed(spans):
            regions[first : last + 1] = [self._joined(regions[first : last + 1], self._members(first, last), chained)]
        return regions

    def _joined(
        self, regions: Sequence[Region], members: Sequence[int], chained: Mapping[int, ChainFamily | None]
    ) -> Region:
        """The other alternatives are only fallbacks if they would store more than the chains read and write."""
        chains = [family for family in chained.values() if family]
        families = (
            each for at in members for each in ((chained[at],) if at in chained else self._families(at)) if each
        )
        fused = Alternative(tuple(families), is_fused=True, uses_tensor_cores=True)
        is_decided = any(family.is_decisive for family in chains)
        others = [
            Alternative(
                tuple(family for option in chosen for family in option.families),
                any(option.is_fused for option in chosen),
                any(option.uses_tensor_cores for option in chosen),
                is_decided or any(option.is_fallback for option in chosen),
            )
            for chosen in _combinations([region.alternatives for region in regions])
        ]
        return Region((fused, *others))

    def _best_chains(self) -> list[dict[int, ChainFamily | None]]:
        """A backward pass reads each row's sums along the columns too, so there they must be stored, not repeated."""
        points = [al.points(group.axes) for group in self.groups]

        def saved(chains: Sequence[Mapping[int, ChainFamily | None]]) -> list[int]:
            return [points[at] for chained in chains for at, family in chained.items() if family is None]

        repeating, largest = list(self._chains(least_points=0)), max(points, default=0)
        if not repeating or largest in saved(repeating):
            return repeating
        storing = list(self._chains(largest))
        return storing if largest in saved(storing) else repeating

    def _chains(self, least_points: int) -> Iterator[dict[int, ChainFamily | None]]:
        """For each chain, the groups that it replaces: with a family, or with nothing where they are not stored."""
        taken: set[int] = set()
        for source, group in enumerate(self.groups):
            may_start = source not in taken and any(reductions(output.value) for output in group.outputs)
            if may_start and (chained := self._chains_from(source, least_points)) and taken.isdisjoint(chained):
                taken |= set(chained)
                yield chained

    def _chains_from(self, source: int, least_points: int) -> dict[int, ChainFamily | None]:
        """Only groups of at least so many points are recomputed by those that read them."""
        producers: dict[str, Definition] = {}
        expanded: dict[int, Group] = {}
        for at in range(source, min(source + _LONGEST_CHAIN, len(self.groups))):
            group = self.groups[at]
            if group.scatter:  # its target is no longer what the definition of that name says
                producers.pop(group.scatter.target, None)
            elif at == source or any(read.tensor in producers for read in group.reads):
                outputs = tuple(expand(output, producers) for output in group.outputs)
                if sum(1 for _ in walk(output.value for output in outputs)) > _MAX_NODES:
                    break
                expanded[at] = replace(group, outputs=outputs)
                if al.points(group.axes) >= least_points:
                    producers |= {output.tensor: output for output in outputs}
        chained: dict[int, ChainFamily | None] = {}
        needed = set(self.context.results)
        for at in reversed(range(source, len(self.groups))):
            group = self.groups[at]
            if needed.isdisjoint(output.written for output in group.outputs):
                chained[at] = None
                continue
            if at in expanded and (family := self._chain_family(expanded[at], is_nested=at == source)):
                chained[at], group = family, expanded[at]
            needed |= {read.tensor for read in group.reads}
        return chained if source in chained and any(chained.values()) else {}

    def _chain_family(self, group: Group, is_nested: bool) -> ChainFamily | None:
        """Pieces repeat the first products, which only pays if those are not stored in any case."""
        context, point = self.context, [al.add(axis) for axis in group.axes]
        values = with_loads([output.at(point) for output in group.outputs], context.layouts)
        writes = (
            Write(context.layouts[output.tensor].at(point), al.cast(value, stored_type(value.dtype)))
            for output, value in zip(group.outputs, values, strict=True)
        )
        epilogue = Sweep(tuple(axis for axis in group.axes if axis.extent > 1), writes=tuple(writes))
        chain = as_chain(epilogue, context.tf32)
        if chain and chain.outputs.extent > LONGEST_SIDE and is_nested:
            chain = in_pieces(epilogue, chain.outputs, context.tf32)
        if not chain or chain.outputs.extent > LONGEST_SIDE:
            return None
        texts = [context.texts[at] for at in group.statements]
        family = ChainFamily(f"{group.name}.chain", texts, chain, context.device)
        return family if _can_run(family) else None


def _can_run(family: Family) -> bool:
    """Very wide or very many operands leave no room on the device. The smallest seeds come last."""
    for seed in reversed(family.seeds()):
        with suppress(ScheduleError):
            return bool(family.lower(seed))
    return False


def _combinations(choices: Sequence[Sequence[Alternative]]) -> list[tuple[Alternative, ...]]:
    """One alternative for each region. However many there are, one has no tensor cores in any region."""
    plain = tuple(next(option for option in chosen if not option.uses_tensor_cores) for chosen in choices)
    return list(dict.fromkeys([*islice(product(*choices), _MAX_ALTERNATIVES), plain]))


def _one_contraction_each(stage: Stage, tf32: bool) -> Iterator[Stage]:
    """If its reductions are not one contraction, all of them but the last product are first stored by themselves."""
    root = stage.root
    singles = [replace(sweep, reductions=(each,)) for sweep in root.inner for each in sweep.reductions]
    fitting = [each for each in singles if as_contraction(replace(stage, root=replace(root, inner=(each,))), tf32)]
    if not fitting or as_contraction(stage, tf32):
        yield stage
        return
    stored = {}
    for number, sweep in enumerate(each for each in singles if each is not fitting[-1]):
        result = sweep.reductions[0].result
        stored[result] = Temporary.over(f"{stage.name}.sum{number}", result.dtype, root.axes).element
        yield Stage(
            stored[result].buffer.name,
            stage.comments,
            Sweep(root.axes, (sweep,), writes=(Write(stored[result], result),)),
        )
    yield replace(stage, root=replace(root, inner=(fitting[-1],)).map(lambda value: al.substitute(value, stored)))


def in_pieces(epilogue: Sweep, outputs: Side, tf32: bool) -> Chain | None:
    """The chain of `epilogue`, with the longest of its `outputs` cut up. The pieces count as a batch."""
    axis = max(outputs.axes, key=lambda each: each.extent)
    if not (most := min(LONGEST_SIDE * axis.extent // outputs.extent, al.length(axis).lo)):
        return None
    width = min(round_up(ceil_div(axis.extent, ceil_div(axis.extent, most)), 8), most)
    tile, name = AxisTile(al.length(axis), 1, 1, width), label(axis.name)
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
