"""A model with its inputs: the thing that is checked."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nnrepro.core.arrays import Array
from nnrepro.runners.worker.torch_settings import AUTOCAST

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
    """It came from PyTorch, and unoptimised ONNX Runtime agreed with eager mode, so it needs no second reference."""
    later_inputs: tuple[dict[str, Array], ...] = field(default=(), repr=False)
    """These are the inputs of each call after the first."""
    is_generated: bool = False
    """Whether we drew the inputs, because the user gave none."""


@dataclass(frozen=True)
class TorchFragment:
    """PyTorch models travel as files, and are built in the process that runs them."""

    kind: ClassVar[str] = "torch"
    path: Path
    function: str = "build"
    inputs: dict[str, Array] | None = field(default=None, repr=False)
    """These replace the model's own inputs, and are in the order of its arguments."""
    is_temporary: bool = False
    """Its folder holds a model that was given in memory, and goes when the call returns."""
    later_inputs: tuple[dict[str, Array], ...] = field(default=(), repr=False)
    """Each is one more call after those that the file gives, with these in place of the first call's tensors."""
    backward: bool = False
    """Whether the gradients of the inputs and parameters are compared too."""
    with_grad: bool = False
    """Whether autograd is on even though nothing needs it. Compilers then take other paths."""
    is_generated: bool = False
    """Whether we drew the inputs, because the user gave none."""
    settings: dict[str, Any] = field(default_factory=dict)
    """These settings of PyTorch are made before the file is read. A `Case` takes them from its compiler."""
    autocast: str = ""
    """If this is set, each call is made under autocast to this dtype."""

    @property
    def is_torchscript(self) -> bool:
        return self.path.suffix.lower() not in (".py", ".pt2")

    def to_wire(self) -> dict[str, Any]:
        """Return the arguments of `torch_models.read`."""
        calls = {"inputs": self.inputs, "later_inputs": self.later_inputs}
        settings = {**self.settings, AUTOCAST: self.autocast} if self.autocast else self.settings
        return {"path": str(self.path.absolute()), "function": self.function, "settings": settings, **calls}


Fragment = OnnxFragment | TorchFragment
