import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x, drop):
        scores = x * 2.0
        scores.view(4, 3).masked_fill_(drop, -9.0)
        return scores


def build():
    return Model().eval(), (randn(12, seed=0), torch.tensor([False, True, False]))
