"""Offering tensor-core kernels beside the other ways to compute a program."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product

from tcjit.codegen import algebra as al
from tcjit.codegen.definitions import Definition
from tcjit.codegen.device import DeviceModel
from tcjit.codegen.fusion import Group, Run
from tcjit.codegen.inlining import expand, reductions
from tcjit.codegen.parts import Part, Way
from tcjit.codegen.schedule import Family
from tcjit.codegen.stage import Place, Stage, Sweep, Write, stored_type, whole_stage, with_loads
from tcjit.codegen.tensor.chain import as_chain
from tcjit.codegen.tensor.chain_family import ChainFamily
from tcjit.codegen.tensor.contraction import as_contraction
from tcjit.codegen.tensor.matmul_family import MatmulFamily
from tcjit.codegen.tensor.passes import Temporary
from tcjit.codegen.tensor.pieces import in_pieces
from tcjit.codegen.tensor.shape import LONGEST_SIDE, has_tensor_cores
from tcjit.codegen.tiled.family import TiledFamily
from tcjit.errors import ScheduleError
from tcjit.forking import cached_property
from tcjit.graph import walk

_LONGEST_CHAIN = 12  # groups from the first product to the last
_MOST_NODES = 4000
_MOST_WAYS = 64
_DECISIVE_WORK, _DECISIVE_SIDE = 1 << 28, 32  # from here on, no other family comes close


@dataclass(frozen=True)
class Context:
    device: DeviceModel
    tf32: bool
    places: Mapping[str, Place]
    results: Sequence[str]
    texts: Sequence[str]  # of every statement


@dataclass(frozen=True)
class _Offer:
    """Tensor-core families for a group."""

    families: tuple[Family, ...]
    is_decisive: bool


def with_tensor_cores(parts: Sequence[Part], runs: Sequence[Run], context: Context) -> list[Part]:
    """Each part computes the run beside it, and its first way has a family for each group."""
    has_halves = any(place.buffer.dtype.is_half for place in context.places.values())
    if not has_tensor_cores(context.device) or not (has_halves or context.tf32):
        return list(parts)
    return _Planner(parts, runs, context).parts()


class _Planner:
    def __init__(self, parts: Sequence[Part], runs: Sequence[Run], context: Context) -> None:
        self.plain_parts, self.context = parts, context
        self.groups = [group for run in runs for group in run.groups]
        self.part_of = [number for number, run in enumerate(runs) for _ in run.groups]
        self.plain = [family for part in parts for family in part.ways[0].families]

    @cached_property
    def offers(self) -> dict[int, _Offer]:
        found = {at: self._offer(group) for at, group in enumerate(self.groups) if not group.scatter}
        return {at: offer for at, offer in found.items() if offer}

    def _offer(self, group: Group) -> _Offer | None:
        if not any(reductions(output.value) for output in group.outputs):
            return None
        context = self.context
        stages = list(_one_contraction_each(whole_stage(group, context.texts, context.places), context.tf32))
        contractions = [as_contraction(stage, context.tf32) for stage in stages]
        families = tuple(
            MatmulFamily(f"{stage.name}.mma", stage.comments, found, context.device)
            if found
            else TiledFamily(stage, context.device)
            for stage, found in zip(stages, contractions, strict=True)
        )
        if not all(_can_run(family) for family, found in zip(families, contractions, strict=True) if found):
            return None
        sides = [min(each.rows.extent, each.columns.extent) for each in contractions if each]
        return _Offer(families, group.work >= _DECISIVE_WORK and max(sides) >= _DECISIVE_SIDE) if sides else None

    def _members(self, first_part: int, last_part: int) -> list[int]:
        return [at for at, number in enumerate(self.part_of) if first_part <= number <= last_part]

    def _families(self, at: int) -> tuple[Family, ...]:
        return self.offers[at].families if at in self.offers else (self.plain[at],)

    def _with_offers(self, number: int) -> Part:
        part, members = self.plain_parts[number], self._members(number, number)
        offers = [self.offers[at] for at in members if at in self.offers]
        if not offers:
            return part
        way = Way(tuple(family for at in members for family in self._families(at)), uses_tensor_cores=True)
        is_decided = any(offer.is_decisive for offer in offers)
        return Part((way, *(replace(each, is_fallback=is_decided) for each in part.ways)))

    def parts(self) -> list[Part]:
        """Chains join the parts that they cross into one."""
        spans: list[tuple[int, int, dict[int, ChainFamily | None]]] = []
        for chained in self._best_chains():
            first, last = self.part_of[min(chained)], self.part_of[max(chained)]
            if spans and first <= spans[-1][1]:
                first, earlier_last, earlier = spans.pop()
                last, chained = max(last, earlier_last), earlier | chained
            spans.append((first, last, chained))
        parts = [self._with_offers(number) for number in range(len(self.plain_parts))]
        for first, last, chained in reversed(spans):
            parts[first : last + 1] = [self._joined(parts[first : last + 1], self._members(first, last), chained)]
        return parts

    def _joined(self, parts: Sequence[Part], members: Sequence[int], chained: Mapping[int, ChainFamily | None]) -> Part:
        """The other ways are only fallbacks if they would store more than the chains read and write."""
        chains = [family for family in chained.values() if family]
        families = (
            each for at in members for each in ((chained[at],) if at in chained else self._families(at)) if each
        )
        fused = Way(tuple(families), is_fused=True, uses_tensor_cores=True)
        is_decided = any(family.is_decisive for family in chains)
        others = [
            Way(
                tuple(family for way in ways for family in way.families),
                any(way.is_fused for way in ways),
                any(way.uses_tensor_cores for way in ways),
                is_decided or any(way.is_fallback for way in ways),
            )
            for ways in _combinations([part.ways for part in parts])
        ]
        return Part((fused, *others))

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
                if sum(1 for _ in walk(output.value for output in outputs)) > _MOST_NODES:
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
        values = with_loads([output.at(point) for output in group.outputs], context.places)
        writes = (
            Write(context.places[output.tensor].at(point), al.cast(value, stored_type(value.dtype)))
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


def _combinations(choices: Sequence[Sequence[Way]]) -> list[tuple[Way, ...]]:
    """One way for each part. However many there are, one has no tensor cores in any part."""
    plain = tuple(next(way for way in ways if not way.uses_tensor_cores) for ways in choices)
    return list(dict.fromkeys([*islice(product(*choices), _MOST_WAYS), plain]))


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
