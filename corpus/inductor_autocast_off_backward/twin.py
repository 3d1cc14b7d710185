import numpy as np
import torch
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x, x2):
        return x @ x2


def build():
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.bfloat16)
    x = rand(1, 1, seed=1)
    x2 = rand(1, 1, seed=0)
    return Model().eval(), (x, x2)
