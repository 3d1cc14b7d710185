import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.upsample = nn.Upsample(scale_factor=2.0, mode="area")

    def forward(self, x):
        return self.upsample(x)


def calls():
    return [(torch.ones(1, 1, 1, 1),), (torch.ones(1, 1, 1, 3),)]


def build():
    return Model().eval(), calls()[0]
