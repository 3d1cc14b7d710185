import numpy as np
import torch
import torch.nn.functional as F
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


def unit(cin, k, rate=1):
    return nn.Sequential(
        nn.Conv2d(cin, 8, k, padding=rate * (k // 2), dilation=rate, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.arms = nn.ModuleList([unit(16, 1), unit(16, 3, 12), unit(16, 3, 24), unit(16, 3, 36)])
        self.pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), unit(16, 1))
        self.main = nn.Sequential(unit(40, 1), nn.Dropout(0.5), unit(8, 3), nn.Conv2d(8, 3, 1))
        self.aux = nn.Sequential(unit(16, 3), nn.Dropout(0.1), nn.Conv2d(8, 3, 1))

    def forward(self, x):
        def resize(t, side):
            return F.interpolate(t, size=(side, side), mode="bilinear", align_corners=False)

        mixed = torch.cat([arm(x) for arm in self.arms] + [resize(self.pooled(x), 28)], 1)
        return resize(self.main(mixed), 56), resize(self.aux(x), 56)


def build():
    return seeded(Model()), (randn(1, 16, 28, 28, seed=0),)
