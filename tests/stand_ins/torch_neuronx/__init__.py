"""A stand-in for torch-neuronx."""

from torch_neuronx.xla_impl import trace  # noqa: F401
