import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x):
        y = x.relu()
        y[1:-1] = 3.0
        return y


def build():
    return Model().eval(), (randn(2, seed=0),)
