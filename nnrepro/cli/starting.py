"""Starts a command's workers before anything else, so that their imports overlap with its own."""

import importlib

from nnrepro import cli
from nnrepro.hosts import forking
from nnrepro.hosts.registry import Compiler
from nnrepro.hosts.workers import Workers


def start_workers(workers: Workers, compiler: Compiler | None, kind: str) -> None:
    """Where they can be, workers are forks of the command, and so NumPy and ONNX are imported only once.

    Someone else's runner has been run here to read its options, and what that did must not reach the reference.
    """
    if cli.owns_the_process and (compiler is None or (compiler.takes(kind) and _is_built_in(compiler))):
        with forking.allowed():
            if compiler:
                workers.compiler(compiler, kind)  # first, because compilers bring their own ONNX and protobuf
            else:
                workers.command()
            if kind == "onnx":
                importlib.import_module("onnx")
            workers.reference(kind)
    workers.start(compiler, kind)


def _is_built_in(compiler: Compiler) -> bool:
    return not compiler.source.endswith(".py")
