"""Picks where checks run: on this machine, or on a Dask cluster."""

import importlib.util

from nnrepro.errors import InputError
from nnrepro.runners.judge import Judge
from nnrepro.runners.workers import Workers


def judge_for(workers: Workers, scheduler: str | None) -> Judge:
    if scheduler is None:
        return Judge(workers)
    if not importlib.util.find_spec("distributed"):
        raise InputError('--scheduler needs Dask; in the checkout, run: pip install ".[dask]"')
    from nnrepro.runners.cluster import ClusterJudge

    return ClusterJudge(workers, scheduler)
