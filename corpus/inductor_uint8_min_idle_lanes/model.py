import torch
from torch import nn


class Model(nn.Module):
    def forward(self, i):
        return i.amin(0)


def build():
    i = torch.ones(16, dtype=torch.uint8)
    return Model().eval(), (i,)
