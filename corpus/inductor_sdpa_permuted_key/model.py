import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, query, key, value):
        scores = query @ key.permute(0, 2, 3, 1)
        return (scores * 0.5).softmax(-1) @ value


def build():
    return Model().eval(), tuple(randn(1, 3, 3, 3, seed=seed) for seed in range(3))
