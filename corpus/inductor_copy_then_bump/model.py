import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, saved, live):
        saved[0:, :] = live[0:, :]
        live.mul_(3.0)
        return saved, live


def build():
    return Model().eval(), (randn(5, 3, seed=0), randn(5, 3, seed=1))
