import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, x2):
        x[:, -2::2] = x2
        return x


def build():
    x = torch.zeros(1, 2)
    x2 = torch.full((1, 1), 2.0)
    return Model().eval(), (x, x2)
