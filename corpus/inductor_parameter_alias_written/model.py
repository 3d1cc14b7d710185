import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        y = torch.relu(x)
        out = torch.nn.Parameter(y)
        y *= 1.5
        return out


def build():
    x = torch.ones(1).requires_grad_()
    return Model().eval(), (x,)
