"""The submodule in which v0.1.1 had the binding of its tuner."""

from collections.abc import Sequence
from typing import Any

from tcjit.compat import caches
from tcjit.compat.functions import function_named, parse_defs
from tcjit.compat.mapping_options import Options
from tcjit.compat.tuner_config import MASTER_DEFAULTS, TunerConfig, tuner_keywords
from tcjit.options.options import OptionsLike
from tcjit.support.files import StrPath


class ATenAutotuner(TunerConfig):
    """The tuner of v0.1.1. It has a setter for each setting."""

    def __init__(self, tc: str) -> None:
        super().__init__()
        self._tc = tc
        parse_defs(tc)

    def tune(
        self,
        cache_file: StrPath,
        name: str,
        inputs: Sequence[Any],
        base_options: OptionsLike,
        starting_options: Sequence[OptionsLike] = (),
    ) -> Options:
        """The search has seeds of its own, and adds the first of the starting options, or else the base ones."""
        function, settings = function_named(self._tc, name), tuner_keywords(MASTER_DEFAULTS, self.settings)
        plain = [each.detach() if hasattr(each, "detach") else each for each in inputs]  # backward is a function too
        best = function.tune(plain, next(iter(starting_options), base_options), settings)
        if cache_file:
            caches.store_prefix(cache_file, best, function.source(plain, best))
        return best

    def load(self, cache_file: StrPath, name: str, inputs: Sequence[Any], num_candidates: int) -> list[Options]:
        return function_named(self._tc, name).best_in(caches.load_prefix(cache_file), inputs)[:num_candidates]
