import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x):
        rows = F.avg_pool2d(x, (2, 1), (2, 1), ceil_mode=True)
        return F.avg_pool2d(rows, (1, 2), (1, 2), ceil_mode=True)


def build():
    return Model().eval(), (randn(1, 4, 4, 4, seed=0),)
