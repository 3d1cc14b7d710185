import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x):
        out = F.avg_pool2d(x, 3, stride=2, padding=1, ceil_mode=True)
        return out


def build():
    x = rand(1, 1, 1, 1, seed=0)
    return Model().eval(), (x,)
