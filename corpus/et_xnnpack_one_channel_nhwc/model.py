import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 1)
        self.conv.weight.data, self.conv.bias.data = randn(3, 1, 1, 1, seed=1), randn(3, seed=2)

    def forward(self, x):
        return self.conv(x)


def build():
    return Model().eval(), (randn(1, 1, 6, 4, seed=0).to(memory_format=torch.channels_last),)
