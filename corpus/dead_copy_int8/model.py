import numpy as np
import torch
from torch import nn


def randint(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).randint(-60, 60, shape), dtype=torch.int8)


class Model(nn.Module):
    def forward(self, v):
        out = torch.zeros_like(v)
        out[:, 0::2].copy_(v[:, 1::2] + 1)
        return out


def build():
    return Model().eval(), (randint(3, 4, seed=0),)
