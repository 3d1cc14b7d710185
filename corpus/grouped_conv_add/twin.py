import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x, w):
        parts = [F.conv2d(a, b) for a, b in zip(x.chunk(4, 1), w.chunk(4, 0))]
        return torch.cat(parts, 1) + 1


def build():
    return Model().eval(), (randn(1, 1024, 12, 12, seed=0), randn(1024, 256, 3, 3, seed=1) / 48)
