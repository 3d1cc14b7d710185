import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x, x2):
        out = (torch.flip(x, [0]).view(3, 3) * x2).sum([1, 2])
        out2 = x2.sum([1, 2])
        return (x2.sum([1, 2]), out2, out)


def build():
    x = torch.ones(9)
    x2 = torch.ones(2, 3, 3, dtype=torch.float16)
    return Model().eval(), (x, x2)
