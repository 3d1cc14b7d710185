"""A stand-in for torch-neuron."""

from torch_neuron.convert import trace  # noqa: F401
