"""The order of the rewrites, and the writes that a program with loops turns out to need or not."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.loops.carrying import carried
from tcjit.codegen.loops.motion import moved, with_starters_last
from tcjit.codegen.loops.partial_sums import with_partial_sums
from tcjit.codegen.loops.running import as_loop
from tcjit.codegen.loops.scattered_products import with_stored_product
from tcjit.codegen.loops.scores import with_scores_in_strips
from tcjit.codegen.loops.statements import Setting, assignment, needed, zero
from tcjit.codegen.translate.sizes import Lengths
from tcjit.lang.affine import form_of
from tcjit.lang.loops import Item, Nest, flattened, live_before, nested, sliced_dims
from tcjit.lang.program import Program, Statement
from tcjit.lang.sizes import Range


def with_plain_loops(lengths: Lengths, data_bytes: int, is_gpu: bool) -> tuple[Program, set[Statement]]:
    """Every loop has a step, and all that is read in or after one has been written.

    Also gives the statements that start a loop's states. They stand just before it.
    """
    program = lengths.bound.program
    setting = Setting(dict(program.tensors), program.results, lengths, data_bytes)
    statements = [each for statement in program.statements for each in as_loop(statement, setting)]
    statements = [each for statement in statements for each in with_stored_product(statement, setting)]
    if not any(each.loops for each in statements):
        stripped = tuple(with_scores_in_strips(statements, setting))
        is_same = stripped == program.statements
        return program if is_same else replace(program, tensors=setting.tensors, statements=stripped), set()
    unwritten = {each.target: each for each in reversed(statements)}
    skipped = {each for each in statements if any(lengths.length(loop.hull) is al.ZERO for loop in each.loops)}
    fills = [
        _zeroing(each, setting) for each in unwritten.values() if each in skipped and each.target not in program.inputs
    ]
    items = nested([*fills, *(each for each in statements if each not in skipped)])
    items = nested(needed(list(flattened(list(carried(moved(items, setting), setting)))), program.results))
    items = tuple(with_partial_sums(items, program.inputs, setting)) if is_gpu else items
    statements, starters = with_starters_last(nested(list(_with_fills(items, program, setting))), setting)
    return replace(program, tensors=setting.tensors, statements=tuple(statements)), starters


def _zeroing(write: Statement, setting: Setting) -> Statement:
    target = setting.tensors[write.target]
    return assignment(write, target, [f"dim{dim}" for dim in range(len(target.box))], zero(target.dtype), ())


def _with_fills(items: Sequence[Item], program: Program, setting: Setting) -> Iterator[Statement]:
    """What a loop is the first to write starts as 0, where that can show."""
    written = set(program.inputs)
    for at, item in enumerate(items):
        if isinstance(item, Nest):
            live = live_before(items[at:], program.results, setting.tensors) - written
            read = {each.tensor for statement in item.statements for each in statement.reads}
            for name, write in {each.target: each for each in reversed(item.statements)}.items():
                if name in live and (name in read or not _covers_target(write, setting)):
                    yield _zeroing(write, setting)
        written |= {each.target for each in flattened([item])}
        yield from flattened([item])


def _covers_target(write: Statement, setting: Setting) -> bool:
    """Whether its slices make up the whole tensor."""
    if not write.scatter or not sliced_dims(write) or any(loop.is_dependent for loop in write.loops):
        return False
    forms = list(filter(None, map(form_of, write.scatter.operands)))
    steps = [
        part for form in forms for part, stride in form.parts if isinstance(part, str) and stride.constant in (1, -1)
    ]
    box = setting.tensors[write.target].box
    if not len(box) == len(forms) == len(set(steps)) or any(len(form.parts) != 1 for form in forms):
        return False
    reached = (Range(lo, hi + 1) for lo, hi in (form.extremes(write.ranges) for form in forms))
    return all(map(setting.same, reached, box))
