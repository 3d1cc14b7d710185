import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, x2, x3):
        return torch.addmm(x, x2, x3)


def build():
    x = torch.ones(())
    x2 = torch.ones(1, 1)
    x3 = torch.ones(1, 1)
    return Model().eval(), (x, x2, x3)
