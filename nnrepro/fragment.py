"""A model with its inputs: the thing that is checked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nnrepro.compare import Array

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class OnnxFragment:
    kind: ClassVar[str] = "onnx"
    path: Path
    model: "onnx.ModelProto" = field(repr=False)
    """External data stays on disk, beside `path`."""
    inputs: dict[str, Array] = field(repr=False)
    is_exported: bool = False
    """Eager PyTorch has vouched for what unoptimised ONNX Runtime makes of it, so that alone judges."""


@dataclass(frozen=True)
class TorchFragment:
    """PyTorch models travel as files, and are built in the process that runs them."""

    kind: ClassVar[str] = "torch"
    path: Path
    function: str = "build"
    inputs: dict[str, Array] | None = field(default=None, repr=False)
    """In order; these replace the model's own."""
    is_temporary: bool = False
    """Its folder holds a model that was given in memory, and goes when the call returns."""

    @property
    def is_torchscript(self) -> bool:
        return self.path.suffix.lower() not in (".py", ".pt2")

    def to_wire(self) -> dict[str, Any]:
        return {"path": str(self.path.absolute()), "function": self.function, "inputs": self.inputs}


Fragment = OnnxFragment | TorchFragment
