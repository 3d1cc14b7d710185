"""A stand-in for TVM 0.8, the release of the founding report, built with Vitis AI."""

from acting import cue, module

__version__ = "0.8.0+standin"


class PassContext:
    config = None

    def __init__(self, opt_level=2, required_pass=None, disabled_pass=None, instruments=None, config=None):
        self.config = config

    def __enter__(self):
        PassContext.config = self.config

    def __exit__(self, *exception):
        PassContext.config = None


def cpu(dev_id=0):
    return "cpu"


def get_global_func(name, allow_missing=False):
    return None if cue("no_codegen") else print


renderers = []
module("tvm.ir.diagnostics", override_renderer=renderers.append)
module("tvm.transform", PassContext=PassContext)
