import numpy as np
import torch
from torch import nn


def randint(high, *shape, seed, dtype=torch.int64):
    return torch.tensor(np.random.RandomState(seed).randint(0, high, shape), dtype=dtype)


class Model(nn.Module):
    def forward(self, x):
        return x * 3


def build():
    return Model().eval(), (randint(9, 2, 3, seed=0, dtype=torch.int32),)
