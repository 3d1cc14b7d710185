import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1, bias=False)
        self.conv.weight.data = torch.ones(1, 1, 1, 1)

    def forward(self, x):
        return self.conv(x)


def build():
    x = torch.ones(1, 1, 1)
    return Model().eval(), (x,)
