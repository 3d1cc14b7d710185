import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float16)


class Model(nn.Module):
    def forward(self, x):
        p = x.sigmoid()
        p[..., 0:2] = p[..., 0:2] * 2.0 - 0.5
        return p


def build():
    return Model().eval(), (randn(1, 2, 4, seed=0),)
