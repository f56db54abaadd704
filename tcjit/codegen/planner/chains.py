"""Finding the runs of groups that one chain on the tensor cores can compute."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice

from tcjit.codegen.families.tensor.chain import ChainFamily
from tcjit.codegen.families.tensor.emit.block_shape import LONGEST_SIDE, has_wgmma
from tcjit.codegen.families.tensor.match.chain import Chain, as_chain
from tcjit.codegen.families.tensor.match.operands import Side
from tcjit.codegen.families.tiled.tiling import AxisTile
from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import expand, reductions, terms
from tcjit.codegen.fusion.rounding import before_steps
from tcjit.codegen.fusion.stages import whole_stage, with_loads
from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import Load, Op, Reduce, Var
from tcjit.codegen.ir.intervals import has_sparse_window
from tcjit.codegen.ir.stage import Sweep, Write, label, stored_type
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.products import Offer, can_run
from tcjit.codegen.translate.definitions import Definition
from tcjit.lang.program import COMPARISONS
from tcjit.support.graph import walk
from tcjit.support.integers import ceil_div, round_up

# What replaces some groups: a chain, another kernel that repeats its products, or nothing where they are not stored.
Chained = dict[int, ChainFamily | Offer | None]
Offering = Callable[[Group, Context], Offer | None]

_Guest = tuple[Group, tuple[Var, ...]]  # a group that another's chain stores, and which of that one's axes it has
_Guests = dict[int, list[_Guest]]

_MOST_PLACINGS = 2
_LONGEST_CHAIN = 12  # groups from the first product to the last
_MAX_NODES = 4000
_FEW = 32  # a copy of a sum with so many times fewer terms only picks elements
_MOST_REPEATS = 4  # of a first product, along axes that it lacks


def chains_in(groups: Sequence[Group], context: Context, offering: Offering) -> list[Chained]:
    found = _Search(groups, context, offering).best_chains()
    replaced = {at for chained in found for at in chained}
    others = [group for at, group in enumerate(groups) if at not in replaced]
    written = {output.tensor for at in replaced for output in groups[at].outputs}

    def could_disagree(at: int, chain: Chain) -> bool:
        """Two kernels may round a split sum apart. That must not show, as it would in `z == max(z)`."""
        if not chain.is_split:
            return False
        stepped = before_steps([output for group in groups for output in group.outputs])
        # A few picked elements, as in a cross-entropy, may differ in the last bit if nothing compares them.
        copies = [x for x in others if _terms(x) * _FEW > chain.work or not stepped.isdisjoint(_ordered([x]))]
        own = {node.axes for node in _ordered([groups[at]])}
        return any(node.axes in own for node in _ordered(copies)) or _compares(chain, written)

    chains = ((at, each) for own in found for at, each in own.items() if isinstance(each, ChainFamily))
    return [] if any(could_disagree(at, each.contraction) for at, each in chains) else found


def _terms(group: Group) -> int:
    return al.points(group.axes) * max((terms(x) for each in group.outputs for x in reductions(each.value)), default=1)


def _sums(group: Group) -> set[tuple[Var, ...]]:
    """Copies of one reduction have the same axes."""
    return {node.axes for each in group.outputs for node in reductions(each.value)}


def _ordered(groups: Sequence[Group]) -> set[Reduce]:
    return {node for group in groups for x in group.outputs for node in reductions(x.value) if node.is_ordered}


def _compares(chain: Chain, tensors: set[str]) -> bool:
    """Whether it compares its products with something in these tensors."""
    results = {each.result for each in chain.products}
    tests = (node for node in walk(chain.terms.values()) if isinstance(node, Op) and node.name in COMPARISONS)
    return any(
        not results.isdisjoint(nodes) and any(isinstance(x, Load) and x.buffer.name in tensors for x in nodes)
        for nodes in (list(walk(each.operands)) for each in tests)
    )


@dataclass(frozen=True)
class _Search:
    groups: Sequence[Group]
    context: Context
    offering: Offering

    def best_chains(self) -> list[Chained]:
        """A backward pass reads each row's sums along the columns too, so there they must be stored, not repeated."""
        points = [al.points(group.axes) for group in self.groups]

        def saved(chains: Sequence[Chained]) -> list[int]:
            return [points[at] for chained in chains for at, family in chained.items() if family is None]

        repeating, largest = list(self._chains(least_points=0)), max(points, default=0)
        if not repeating or largest in saved(repeating):
            return repeating
        storing = list(self._chains(largest))
        return storing if largest in saved(storing) else repeating

    def _chains(self, least_points: int) -> Iterator[Chained]:
        taken: set[int] = set()
        for source, group in enumerate(self.groups):
            may_start = source not in taken and any(reductions(output.value) for output in group.outputs)
            if may_start and (chained := self._chains_from(source, least_points)) and taken.isdisjoint(chained):
                taken |= set(chained)
                yield chained

    def _chains_from(self, source: int, least_points: int) -> Chained:
        """Only groups of at least so many points are recomputed by those that read them."""
        producers: dict[str, Definition] = {}
        expanded: dict[int, Group] = {}
        first, largest = self.groups[source], max(al.points(group.axes) for group in self.groups)
        own_sums = _sums(first) if al.points(first.axes) >= least_points else set()

        def is_twin(group: Group) -> bool:
            """A matrix of scores that computes the source's product again, and so does not read the source."""
            return al.points(group.axes) == largest and not own_sums.isdisjoint(_sums(group))

        for at in range(source, min(source + _LONGEST_CHAIN, len(self.groups))):
            group = self.groups[at]
            if group.scatter:  # its target is no longer what the definition of that name says
                producers.pop(group.scatter.target, None)
            elif at == source or any(x.tensor in producers for x in group.reads) or is_twin(group):
                outputs = tuple(expand(output, producers) for output in group.outputs)
                if sum(1 for _ in walk(output.value for output in outputs)) > _MAX_NODES:
                    break
                expanded[at] = replace(group, outputs=outputs)
                if al.points(group.axes) >= least_points:
                    producers |= {output.tensor: output for output in outputs}
        chained: Chained = {}
        guests: _Guests = {}
        needed = set(self.context.results)
        for at in reversed(range(source, len(self.groups))):
            group = self.groups[at]
            if needed.isdisjoint(output.written for output in group.outputs):
                chained[at] = None
                continue
            family = chain_family(expanded[at], self.context, is_nested=at == source) if at in expanded else None
            if family and family.contraction.work <= _MOST_REPEATS * sum(map(_terms, self.groups[source : at + 1])):
                group = expanded[at]
                if not self._joins_a_later_chain(at, expanded, chained, guests):
                    chained[at] = family
            elif at in expanded and (offer := self._repeating(group, expanded[at], self.groups[source])):
                group, chained[at] = expanded[at], offer
            needed |= {read.tensor for read in group.reads}
        return chained if source in chained and any(isinstance(x, ChainFamily) for x in chained.values()) else {}

    def _repeating(self, group: Group, expanded: Group, source: Group) -> Offer | None:
        """For a reader that only sums up the matrix, as the gradient of a bias does."""
        points = al.points(source.axes)
        if not al.points(group.axes) < points <= _terms(group) or _terms(expanded) > _MOST_REPEATS * _terms(source):
            return None
        if _ordered([expanded]) & before_steps(expanded.outputs):
            return None
        offer = self.offering(expanded, self.context)
        return offer if offer and offer.is_worthwhile else None

    def _joins_a_later_chain(self, at: int, expanded: Mapping[int, Group], chained: Chained, guests: _Guests) -> bool:
        """One that finds the group's values anyway, as attention does each row's maximum, can store them too."""
        group, names = expanded[at], {each.tensor for each in self.groups[at].outputs}
        for later in range(at + 1, len(self.groups)):
            if later in chained and not chained[later]:
                continue
            host = expanded[later] if later in chained else self.groups[later]
            reads = [*host.reads, *(x for guest, _ in guests.get(later, ()) for x in guest.reads)]
            if any(read.tensor in names for read in reads):
                return False
            old = found if isinstance(found := chained.get(later), ChainFamily) else None
            for axes in islice(_placings(group.axes, host.axes), _MOST_PLACINGS) if old else ():
                joined = [*guests.get(later, ()), (group, axes)]
                new = chain_family(host, self.context, False, joined)
                if old and new and _effort(new) == _effort(old):
                    chained[at], chained[later], guests[later] = None, new, joined
                    return True
        return False


def _placings(axes: Sequence[Var], among: Sequence[Var]) -> Iterator[tuple[Var, ...]]:
    lengths = list(map(al.length, axes))
    return (each for each in combinations(among, len(axes)) if list(map(al.length, each)) == lengths)


def _effort(family: ChainFamily) -> tuple[int, ...]:
    chain = family.contraction
    return len(chain.products), len(chain.seconds), chain.work, family.skips


def _writes(group: Group, axes: Sequence[Var], every: Sequence[Var], context: Context) -> Iterator[Write]:
    """Over `axes`, at the first point of the others."""
    point, is_first = list(map(al.add, axes)), al.both(*(al.compare("eq", x, 0) for x in every if x not in axes))
    values = with_loads([output.at(point) for output in group.outputs], context.layouts)
    for output, value in zip(group.outputs, values, strict=True):
        yield Write(context.layouts[output.tensor].at(point), al.cast(value, stored_type(value.dtype)), is_first)


def chain_family(group: Group, context: Context, is_nested: bool, guests: Sequence[_Guest] = ()) -> ChainFamily | None:
    """Pieces repeat the first products, which only pays if those are not stored in any case."""
    writes = (x for each, axes in ((group, group.axes), *guests) for x in _writes(each, axes, group.axes, context))
    epilogue = Sweep(tuple(axis for axis in group.axes if axis.extent > 1), writes=tuple(writes))
    chain = as_chain(epilogue, context.tf32)
    # The sums of a split product take twice the registers.
    widest = LONGEST_SIDE // (2 if chain and any(each.scale != 1 for each in chain.seconds) else 1)
    if chain and chain.outputs.extent > widest and (is_nested or chain.outputs.extent <= LONGEST_SIDE):
        chain = in_pieces(epilogue, chain.outputs, widest, context.tf32)
    elif has_wgmma(context.device):
        widest *= 2  # two warp groups share a row
    if not chain or chain.outputs.extent > widest:
        return None
    texts = [context.texts[at] for at in group.statements]
    family = ChainFamily(f"{group.name}.chain", texts, chain, context.device)
    if not family.skips and has_sparse_window(whole_stage(group, context.texts, context.layouts).root):
        return None
    return family if can_run(family) else None


def in_pieces(epilogue: Sweep, outputs: Side, widest: int, tf32: bool) -> Chain | None:
    """The chain of `epilogue`, with the longest of its `outputs` cut up. The pieces count as a batch."""
    axis = max(outputs.axes, key=lambda each: each.extent)
    if not (most := min(widest * axis.extent // outputs.extent, al.length(axis).lo)):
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
    seconds = tuple(replace(each, rights=(replace(each.right, lines=narrow),)) for each in chain.seconds)
    return replace(chain, outputs=narrow, seconds=seconds)
