import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x):
        return x[:, :2], x[:, 2:]


def build():
    return Model().eval(), (randn(2, 6, seed=0),)
