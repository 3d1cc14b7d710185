"""How many checks run at a time when the user does not say."""

import os
from types import SimpleNamespace

import psutil
import pytest

from nnrepro.hosts.registry import parse_compiler
from nnrepro.judge.case import Command


@pytest.mark.parametrize(
    ("subject", "cores", "gibibytes", "jobs"),
    [
        (parse_compiler("onnxruntime"), 2, 64, 2),
        (parse_compiler("onnxruntime"), 32, 64, 4),
        (parse_compiler("onnxruntime"), 32, 16, 2),
        (parse_compiler("onnxruntime"), 32, 4, 1),
        (parse_compiler("onnxruntime:provider=cuda"), 32, 64, 1),
        (Command("check {}"), 32, 64, 1),
    ],
)
def test_the_default_follows_the_machine_and_the_subject(judge, monkeypatch, subject, cores, gibibytes, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gibibytes << 30))
    assert judge.default_jobs(subject) == jobs
