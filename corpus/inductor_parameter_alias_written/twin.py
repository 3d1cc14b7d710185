import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        out = torch.nn.Parameter(x)
        x *= 1.5
        return out


def build():
    x = torch.ones(1)
    return Model().eval(), (x,)
