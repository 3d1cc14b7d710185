import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x, gain):
        return (x.t() * gain.squeeze(2)).t()


def build():
    return Model().eval(), (randn(3, 5, seed=0), randn(5, 3, 1, seed=1))
