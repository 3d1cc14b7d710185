import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4, affine=False)

    def forward(self, x):
        return self.norm(x)


def build():
    return Model().eval(), (randn(1, 4, 8, 8, seed=0),)
