import torch
from torch import nn


class Model(nn.Module):
    def forward(self):
        return torch.ones(1).cumsum(0, dtype=torch.float64)


def build():
    return Model().eval(), ()
