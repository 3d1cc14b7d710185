import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x):
        y = x + 1.0
        y.diagonal().zero_()
        return y


def build():
    return Model().eval(), (randn(4, 4, seed=0),)
