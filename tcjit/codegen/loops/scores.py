"""Finding the best K of more scores than can be stored, a strip of rows at a time."""

from collections.abc import Sequence

from tcjit.codegen.loops.statements import Setting
from tcjit.codegen.loops.strips import in_strips
from tcjit.codegen.translate.definitions import AFFORDABLE_EXCESS
from tcjit.codegen.translate.ranking import STRIP_BYTES, has_costly_scores
from tcjit.lang.program import Statement, indices_in
from tcjit.support.graph import walk

_SMALL_BYTES = 16 << 20  # of scores that are not worth further launches
_USUAL_STRIPS = 16


def with_scores_in_strips(statements: Sequence[Statement], setting: Setting) -> Sequence[Statement]:
    """Of a program that has no loops."""
    for ranking in (each for each in statements if each.rank):
        is_window = any(all(indices_in([end]) for end in ends) for ends in ranking.bounds.values())
        if not is_window and (names := _huge_scores(ranking, statements, setting)):
            nbytes = sum(map(setting.nbytes, names))
            strip_bytes = max(setting.data_bytes // 2, min(nbytes // _USUAL_STRIPS, STRIP_BYTES))
            if looped := in_strips(statements, names, strip_bytes, setting):
                return looped
    return statements


def _huge_scores(ranking: Statement, statements: Sequence[Statement], setting: Setting) -> list[str]:
    """The last costly temporaries on the way to its terms."""
    most_bytes = max(AFFORDABLE_EXCESS * setting.data_bytes, _SMALL_BYTES)

    def is_costly(each: Statement) -> bool:
        terms = setting.points([each.ranges[name] for name in each.reduced])
        return each is not ranking and has_costly_scores(terms, setting.points(setting.tensors[each.target].box))

    def sources(reader: Statement) -> list[Statement]:
        huge = {read.tensor for read in reader.reads if setting.nbytes(read.tensor) > most_bytes}
        return [] if is_costly(reader) else [each for each in statements if each.target in huge]

    return list(dict.fromkeys(each.target for each in walk([ranking], sources) if is_costly(each)))
