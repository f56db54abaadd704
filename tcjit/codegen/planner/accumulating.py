"""Offering an update in place, such as `C += A B`, as the epilogue of the product that it adds."""

from tcjit.codegen.fusion.grouping import Group
from tcjit.codegen.fusion.inlining import expand
from tcjit.codegen.fusion.updates import new_values
from tcjit.codegen.planner.context import Context
from tcjit.codegen.planner.regions import Alternative, Region, beside, joined
from tcjit.codegen.planner.tensor_cores import group_offer


def as_one_product(product: Group, update: Group, regions: tuple[Region, Region], context: Context) -> Region | None:
    """In place of the two groups' regions, if the first only makes what the second writes."""
    [new, *others] = product.outputs
    is_alone = any(each.names == {product.name} for each in regions[0].alternatives) and not others
    if not is_alone or update.scatter or all(new.tensor != new_values(each.tensor) for each in update.outputs):
        return None
    whole = Group(tuple(expand(each, {new.tensor: new}) for each in update.outputs))
    offer = None if whole.conflicts else group_offer(whole, context)
    if not offer or [each.name for each in offer.families] != [f"{update.name}.mma"]:
        return None
    option = Alternative(offer.families, uses_tensor_cores=True, is_fallback=not offer.is_worthwhile)
    return beside(option, joined(regions), is_decisive=False)
