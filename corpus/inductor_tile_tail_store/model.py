import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, x):
        act = F.gelu(x)
        extra = x.shape[2] - x.shape[1]
        left = F.pad(act, (0, 0, 0, 0, 0, extra), value=0.25)
        right = F.pad(act.permute(3, 2, 1, 0), (0, 0, 0, extra), value=0.25)
        return left @ right


def build():
    return Model().eval(), (randn(1, 8, 66, 66, seed=0).to(memory_format=torch.channels_last),)
