import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.avgpool = nn.AvgPool2d(1, ceil_mode=True)

    def forward(self, x):
        return self.avgpool(x)


def build():
    x = rand(1, 1, 1, 1, seed=0)
    return Model().eval(), (x,)
