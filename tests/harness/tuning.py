"""Running the tuner in tests, and making its candidates misbehave."""

import math
from dataclasses import replace

from tcjit.runtime.binaries.build import job_for
from tcjit.tune.autotune import autotune
from tcjit.tune.search import portfolio
from tests.harness.examples import ROOT, small_example


def example(name):
    return small_example(ROOT / f"examples/{name}.tc")


def outcomes(kernel, inputs, options=None, candidates=None, **settings):
    counted = {"pop_size": candidates, "generations": 1} if candidates else {}
    return autotune(kernel.__tcjit__, inputs, options, None, False, counted | settings).outcomes


def sabotage(monkeypatch, change, which=(1,)):
    """Changes the source of some candidates, numbered in the order that they are printed. The default is 0."""
    order = {}

    def sabotaged(*arguments):
        job = job_for(*arguments)
        return replace(job, source=change(job.source)) if order.setdefault(job, len(order)) in which else job

    monkeypatch.setattr(portfolio, "job_for", sabotaged)
    monkeypatch.setattr(
        portfolio.FamilySearch, "to_beat_us", lambda line: math.inf
    )  # so that even a slow one is checked
