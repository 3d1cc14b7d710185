import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("i", torch.zeros(1, dtype=torch.int64))

    def forward(self, x, x2):
        return x.index_put((self.i,), x2, accumulate=True)


def build():
    x = rand(1, seed=0)
    x2 = rand(1, seed=2)
    return Model().eval(), (x, x2)
