import torch
from torch import nn


class Model(nn.Module):
    def forward(self, words):
        halves = words.view(torch.int32) * 3
        halves.add_(7)
        words[:, 1:3] = 9
        return halves.view(torch.int64)


def build():
    return Model().eval(), (torch.arange(15).reshape(3, 5) * 7 - 50,)
