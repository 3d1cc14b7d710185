import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float16)


class Model(nn.Module):
    def forward(self, x, w):
        return F.conv2d(x, w, groups=2) + 1


def build():
    return Model().eval(), (randn(1, 256, 4, 4, seed=0), randn(4, 128, 3, 3, seed=1) / 32)
