"""The final form of a gradient with loops: only what is needed, and without the copies that kept steps apart."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from tcjit.lang.dtypes import DType
from tcjit.lang.gradient import terms
from tcjit.lang.gradient.blocks import Fresh, Item, Repeat, pruned, steps_in
from tcjit.lang.gradient.loops.scans import ScopedSteps, indices, lowered
from tcjit.lang.gradient.steps import Step
from tcjit.lang.gradient.terms import Term
from tcjit.lang.program import Reducer
from tcjit.support.graph import fold

_NUMBER = re.compile(r"_\d+(?=_|$)")


def finished(builder: ScopedSteps, gradients: Mapping[str, tuple[str, Term]]) -> tuple[dict[str, str], Sequence[Item]]:
    """The printed name of each tensor, and the function's body."""
    results = [Step(name, builder.axes_of(tensor), value) for name, (tensor, value) in gradients.items()]
    items, _ = pruned([*lowered(builder.block), *results], gradients)
    readers = Counter(name for step in steps_in(items) for name in step.sources if name != step.name)
    names: dict[str, str] = {}
    for step, (tensor, value) in zip(results, gradients.values(), strict=True):
        is_own = builder.is_whole(value, step.axes) and value.label not in {*names, *builder.inputs}
        if is_own and not (builder.dtype_of(tensor).is_narrow and _is_reread(value.label, items, readers)):
            names[value.label] = step.name
            items.remove(step)
        else:
            builder.steps[step.name], names[step.name] = step, step.name
    body = _declared(_tidied(items, builder, names))
    return _short_names(body, builder, names), body


def _is_reread(tensor: str, items: Sequence[Item], readers: Mapping[str, int]) -> bool:
    """Whether anything but its result would see it rounded."""
    is_summed = any(x.name == tensor and x.is_in_place and x.reducer is Reducer.SUM for x in steps_in(items))
    return is_summed or readers[tensor] > 1


def _short_names(items: Sequence[Item], builder: ScopedSteps, results: Mapping[str, str]) -> dict[str, str]:
    """Numbers the tensors afresh, since most of those that took a name are gone."""
    names = dict(results)
    builder.names = builder.names - {*builder.steps, *builder.variables} | set(results.values())
    for name in (step.name for step in steps_in(items) if step.name not in names):
        is_numbered = any(each in name for each in builder.written if _NUMBER.search(each))  # by the program itself
        names[name] = builder.claim(name if is_numbered else _NUMBER.sub("", name))
    return names


def _tidied(items: Sequence[Item], builder: ScopedSteps, results: Container[str]) -> list[Item]:
    body = [replace(x, body=_tidied(x.body, builder, results)) if isinstance(x, Repeat) else x for x in items]
    end = 0
    while end < len(body):
        shorter = _merged(body, end, builder, results)
        body, end = shorter or body, end + (not shorter)
    return body


def _merged(body: list[Item], end: int, builder: ScopedSteps, results: Container[str]) -> list[Item] | None:
    """The body without the copy at `end`, if the step that it copies can write the variable itself."""
    copy = body[end]
    if not isinstance(copy, Step) or copy.value.op != "read" or copy.name not in builder.variables:
        return None
    name, earlier = copy.value.label, body[:end]
    step = next((each for each in earlier if isinstance(each, Step) and each.name == name), None)
    if not step or name in builder.variables or name in results or not builder.is_whole(copy.value, copy.points):
        return None
    at = body.index(step)
    between = list(steps_in(body[at + 1 : end]))
    if not copy.start:
        if not _may_overwrite(step, copy.name) or any(copy.name in (x.name, *x.sources) for x in between):
            return None
        later = list(steps_in(body[end + 1 :]))
        if any(name in x.sources for x in later) and any(x.name == copy.name for x in later):
            return None
        return [*body[:at], *(_renamed(each, name, copy.name) for each in (*body[at:end], *body[end + 1 :]))]
    is_alone = sum(name in each.sources for each in steps_in(body)) == 1
    if copy.reducer is not Reducer.ANY or step.reducer or not is_alone or any(x.name in step.sources for x in between):
        return None
    whole = replace(copy, value=step.at(step.value, copy.value.operands))
    return [*body[:at], *body[at + 1 : end], whole, *body[end + 1 :]]


def _may_overwrite(step: Step, variable: str) -> bool:
    """A statement may read its target only at its own element, and only if it reduces nothing."""
    own = tuple(indices(step.axes))

    def reads(roots: Sequence[Term]) -> list[Term]:
        return [each for each in terms.accesses(roots) if each.label == variable]

    if step.reducer and reads(step.roots[bool(step.start) :]):
        return False
    return all(each.op == "read" and each.operands == own for each in reads(step.roots))


def _renamed(item: Item, old: str, new: str) -> Item:
    def visit(node: Term, operands: list[Term]) -> Term:
        return terms.make(node.op, node.dtype, operands, new if node.is_access and node.label == old else node.label)

    if isinstance(item, Repeat):
        return replace(item, body=[_renamed(each, old, new) for each in item.body])
    if isinstance(item, Fresh):
        return item
    return replace(item.mapped(lambda term: fold(term, visit)), name=new if item.name == old else item.name)


def _declared(items: Sequence[Item]) -> list[Item]:
    """With fills for the tensors that a loop would otherwise read before their first write."""
    found: list[Item] = []
    for at, item in enumerate(items):
        if isinstance(item, Fresh):
            name = item.fill.name
            first = next(each for each in steps_in(items[at:]) if name in each.sources)
            found += [] if first.name == name and _declares(first) else [item.fill]
        else:
            found.append(replace(item, body=_declared(item.body)) if isinstance(item, Repeat) else item)
    return found


def _declares(write: Step) -> bool:
    """Whether a slice write can be the first. If it reads its target, it has to be a recurrence in one line."""
    reads = terms.accesses([write.value])
    own = [each for each in reads if each.label == write.name]
    is_typed = write.dtype is DType.FLOAT32 or any(x.dtype is write.dtype and x.label != write.name for x in reads)
    is_shifted = all(each.op == "pad" and all(map(_is_shift, each.subscripts, write.place)) for each in own)
    return not own or (is_typed and is_shifted and write.dtype.is_float)


def _is_shift(subscript: Term, index: Term) -> bool:
    if subscript.op in ("add", "sub") and subscript.operands[1].op == "size":
        return subscript.operands[0] is index and subscript.operands[1].label.constant is not None
    return subscript is index
