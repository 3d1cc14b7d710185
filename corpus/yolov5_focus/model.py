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
        self.body = nn.Sequential(nn.Conv2d(12, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU())

    def forward(self, x):
        return self.body(torch.cat([x[..., r::2, c::2] for c in (0, 1) for r in (0, 1)], 1))


def build():
    return seeded(Model()), (randn(1, 3, 16, 16, seed=0),)
