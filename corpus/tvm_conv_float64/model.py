import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1)
        self.conv.weight.data = torch.ones(1, 1, 1, 1, dtype=torch.float64)
        self.conv.bias.data = torch.ones(1, dtype=torch.float64)

    def forward(self, x):
        return self.conv(x)


def build():
    x = torch.ones(1, 1, 1, 1, dtype=torch.float64)
    return Model().eval(), (x,)
