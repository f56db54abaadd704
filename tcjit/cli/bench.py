"""`tcjit bench`."""

import json
from dataclasses import asdict

from tcjit.cli.request import Request, chosen_gpu
from tcjit.tune.benchmark import benchmark


def bench(request: Request, device: str | None, as_json: bool) -> None:
    ordinal, inputs = chosen_gpu(device), request.inputs(request.size_sets()[0])
    result = benchmark(request.function, inputs, request.options, "cpu" if ordinal is None else ordinal)
    print(json.dumps(asdict(result), indent=1) if as_json else result)
