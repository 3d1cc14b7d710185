"""What the stand-ins share. None of them is a compiler: each takes a vendor's arguments and replays its logs.

Their releases end in `+standin`, so nnrepro records nothing that they give. A stand-in lists only some of
the vendor's keywords, and raises on any other.
"""

import glob
import json
import os
import sys
import types
from pathlib import Path


def cue(name):
    """A setting from the JSON file that STAND_IN_CUES names. It is read each time, so one worker serves many tests."""
    path = os.environ.get("STAND_IN_CUES")
    return json.loads(Path(path).read_text()).get(name) if path else None


def fake_device_file(pattern):
    """Make `pattern` match a file exactly when the cue "device" is set."""
    real = glob.glob
    glob.glob = lambda path, **flags: [path] * bool(cue("device")) if path == pattern else real(path, **flags)


def put_programs_on_path():
    os.environ["PATH"] += os.pathsep + str(Path(__file__).with_name("bin"))


def module(name, **members):
    """Make a module importable, and the packages above it."""
    if name not in sys.modules:
        parent, _, last = name.rpartition(".")
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = []
        setattr(module(parent), last, sys.modules[name])
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


def run_in(dtype, model, inputs):
    """A PyTorch model's results, computed in a narrower dtype and returned in it."""
    import copy

    return copy.deepcopy(model).to(dtype)(*[t.to(dtype) if t.is_floating_point() else t for t in inputs])


def run_onnx(model, inputs):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, inputs)
