import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


def randint(high, *shape, seed, dtype=torch.int64):
    return torch.tensor(np.random.RandomState(seed).randint(0, high, shape), dtype=dtype)


class Model(nn.Module):
    def forward(self, x, count):
        return x * count.reciprocal()


def build():
    return Model().eval(), (randn(2, 3, seed=0) * 8, randint(6, 2, 3, seed=1) + 2)
