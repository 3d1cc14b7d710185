import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def rand(*shape, seed, low=-1, high=1, dtype=torch.float32):
    return torch.tensor(np.random.RandomState(seed).uniform(low, high, shape)).to(dtype)


class Model(nn.Module):
    def forward(self, x, scalar):
        return F.rms_norm(x * scalar, (1,))


def calls():
    x = rand(1, seed=0)
    return [(x, 0.25), (x, 0.5), (x, 1.5)]


def build():
    return Model().eval(), calls()[0]
