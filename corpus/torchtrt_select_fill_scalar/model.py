import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[..., 0] = 2.5
        return y


def build():
    return Model().eval(), (randn(1, 2, 3, seed=0),)
