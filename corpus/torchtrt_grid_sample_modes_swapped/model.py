import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x, grid):
        return F.grid_sample(x, grid, mode="bilinear", align_corners=False)


def build():
    return Model().eval(), (randn(1, 2, 4, 4, seed=0), randn(1, 3, 3, 2, seed=1) / 2)
