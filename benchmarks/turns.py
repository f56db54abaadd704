"""Sharing one GPU among processes that compile side by side, and are then timed one after another."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch


def in_turns(names: Sequence[str], warm: Callable, measure: Callable, jobs: int) -> Iterator[dict]:
    """What `measure` makes of each name, in the process that did its `warm`, unless a fault has spoilt that."""
    pending, owners, context = iter(names), {}, multiprocessing.get_context("spawn")

    def fresh() -> ProcessPoolExecutor:
        return stack.enter_context(ProcessPoolExecutor(1, context))

    def share(_: int) -> None:
        worker = fresh()
        for name in pending:
            if worker.submit(_warm, warm, name).exception():  # a fault, as in a kernel that torch.compile tries
                spoilt, worker = worker, fresh()
                owners.update({each: worker for each, owner in list(owners.items()) if owner is spoilt})
                owners[name] = fresh()
            else:
                owners[name] = worker

    with ExitStack() as stack:
        with ThreadPoolExecutor(jobs) as feeders:
            list(feeders.map(share, range(min(jobs, len(names)))))
        for name in names:
            yield owners[name].submit(_measure, measure, name).result()


def _warm(warm: Callable, name: str) -> None:
    """cuDNN remembers its choices for each thread, and must not keep those that it makes on a busy GPU."""
    with ThreadPoolExecutor(1) as thread, suppress(Exception):  # it will fail again where that is reported
        thread.submit(warm, name).result()
    torch.cuda.empty_cache()


def _measure(measure: Callable, name: str) -> dict:
    try:
        return measure(name)
    except Exception as failure:  # one workload must not hide the rest of the table
        return {"setup": {"failed": repr(failure)[:200]}}
    finally:
        with suppress(torch.AcceleratorError):
            torch.cuda.empty_cache()
