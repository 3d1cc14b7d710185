import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x, w, b):
        return F.conv2d(x, w, bias=b)


def build():
    return Model().eval(), (randn(1, 2, 5, 5, seed=0), randn(3, 2, 3, 3, seed=1), randn(3, seed=2))
