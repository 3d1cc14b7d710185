import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return F.gelu(x, approximate="tanh")


def build():
    x = torch.tensor([-3.5])
    return Model().eval(), (x,)
