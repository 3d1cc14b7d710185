import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float16)


class Model(nn.Module):
    def forward(self, v):
        out = torch.zeros_like(v)
        out[:, 0::2].copy_(v[:, 1::2] + 1)
        return out


def build():
    return Model().eval(), (randn(3, 4, seed=0),)
