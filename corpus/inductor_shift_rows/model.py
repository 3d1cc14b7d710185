import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, ring):
        older = ring[:-2].clone()
        ring[2:] = older
        return ring * 0.5


def build():
    return Model().eval(), (randn(7, 5, seed=0),)
