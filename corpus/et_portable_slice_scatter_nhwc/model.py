import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x, x2):
        return torch.slice_scatter(x, x2, 1, 1, 2)


def build():
    x = rand(1, 2, 1, 2, seed=0).to(memory_format=torch.channels_last)
    x2 = rand(1, 1, 1, 2, seed=1)
    return Model().eval(), (x, x2)
