import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x):
        return torch.empty_like(x)


def build():
    x = rand(1, seed=0, low=0.5, high=1.5)
    return Model().eval(), (x,)
