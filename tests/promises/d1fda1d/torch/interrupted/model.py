import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.flip(torch.relu(x - 3) * x, [1]) + x


def build():
    x = torch.tensor([[0.0, 1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0]])
    return Model().eval(), (x,)
