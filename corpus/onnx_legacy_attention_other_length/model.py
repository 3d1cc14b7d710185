import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, x, x2, x3, x4, x5):
        out, _ = F.multi_head_attention_forward(
            x, x, x, 1, 1, x2, x3, None, None, False, 0.0, x4, x5, need_weights=False
        )
        return out


def calls():
    x2 = torch.ones(3, 1).requires_grad_()
    x3 = torch.zeros(3).requires_grad_()
    x4 = torch.ones(1, 1).requires_grad_()
    x5 = torch.zeros(1).requires_grad_()
    return [
        (torch.ones(1, 1, 1).requires_grad_(), x2, x3, x4, x5),
        (torch.ones(2, 1, 1).requires_grad_(), x2, x3, x4, x5),
    ]


def build():
    return Model().eval(), calls()[0]
