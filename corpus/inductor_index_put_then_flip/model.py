import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, table, rows, fresh):
        table[rows] = fresh
        table += table.flip(0)
        return table


def build():
    return Model().eval(), (randn(6, 5, seed=0), torch.tensor([4, 1]), randn(2, 5, seed=1))
