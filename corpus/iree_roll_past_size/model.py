import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x):
        return torch.roll(x, 3, 3)


def build():
    x = rand(1, 1, 1, 2, seed=0)
    return Model().eval(), (x,)
