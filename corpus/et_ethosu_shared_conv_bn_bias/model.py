import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


def seeded(model):
    """Default initialisation varies with the CPU and the release, so every weight is drawn here."""
    for seed, (name, tensor) in enumerate(model.state_dict().items(), 100):
        if tensor.is_floating_point() and name.endswith(("weight", "bias", "mean", "var")):
            values = randn(*tensor.shape, seed=seed) / 4
            tensor.copy_(values.abs() + 0.5 if name.endswith("var") else values)
    return model.eval()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(2)

    def forward(self, fine, coarse):
        return self.norm(self.conv(fine)), self.norm(self.conv(coarse))


def build():
    return seeded(Model()), (randn(1, 2, 4, 4, seed=0), randn(1, 2, 2, 2, seed=1))
