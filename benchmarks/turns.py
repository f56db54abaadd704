"""Sharing one GPU among processes that compile side by side, and are then timed one after another."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain

import torch


def in_turns(names: Sequence[str], warm: Callable, measure: Callable, jobs: int) -> Iterator[dict]:
    """What `measure` makes of each name, in the process that did its `warm`."""
    pending, context = iter(names), multiprocessing.get_context("spawn")

    def share(worker: ProcessPoolExecutor) -> list[tuple[str, ProcessPoolExecutor]]:
        return [(worker.submit(_warm, warm, name).result(), worker) for name in pending]

    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(jobs)]
        with ThreadPoolExecutor(jobs) as feeders:
            owners = dict(chain.from_iterable(feeders.map(share, workers)))
        for name in names:
            yield owners[name].submit(_measure, measure, name).result()


def _warm(warm: Callable, name: str) -> str:
    """cuDNN remembers its choices for each thread, and must not keep those that it makes on a busy GPU."""
    with ThreadPoolExecutor(1) as thread, suppress(Exception):  # it will fail again where that is reported
        thread.submit(warm, name).result()
    torch.cuda.empty_cache()
    return name


def _measure(measure: Callable, name: str) -> dict:
    try:
        return measure(name)
    except Exception as failure:  # one workload must not hide the rest of the table
        return {"setup": {"failed": repr(failure)[:200]}}
    finally:
        torch.cuda.empty_cache()
