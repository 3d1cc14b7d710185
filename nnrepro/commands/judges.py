"""Picks where checks run: on this machine, or on a Dask cluster."""

import importlib.util

from nnrepro.core.errors import InputError
from nnrepro.hosts.workers import Workers
from nnrepro.judge.judge import Judge


def judge_for(workers: Workers, scheduler: str | None) -> Judge:
    if scheduler is None:
        return Judge(workers)
    if not importlib.util.find_spec("distributed"):
        raise InputError('--scheduler needs Dask; in the checkout, run: pip install ".[dask]"')
    from nnrepro.judge.cluster.client import ClusterJudge

    return ClusterJudge(workers, scheduler)
