import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x, x2):
        return torch.sub(x, x2, alpha=2)


def build():
    x = rand(1, seed=0)
    x2 = rand(1, seed=1)
    return Model().eval(), (x, x2)
