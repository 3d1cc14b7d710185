import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


class Model(nn.Module):
    def forward(self, delta, ref):
        w = (ref[:, 2] - ref[:, 0])[:, None]
        h = (ref[:, 3] - ref[:, 1])[:, None]
        cx = delta[:, 0::4] * w + ref[:, 0:1] + 0.5 * w
        cy = delta[:, 1::4] * h + ref[:, 1:2] + 0.5 * h
        rx = 0.5 * w * delta[:, 2::4].clamp(max=4.0).exp()
        ry = 0.5 * h * delta[:, 3::4].clamp(max=4.0).exp()
        out = torch.zeros_like(delta)
        out[:, 0::4] = cx - rx
        out[:, 1::4] = cy - ry
        out[:, 2::4] = cx + rx
        out[:, 3::4] = cy + ry
        return out.view(1, -1, 4)


def build():
    low = randn(12, 2, seed=1).abs() * 5
    boxes = torch.cat((low, low + 1 + randn(12, 2, seed=2).abs() * 4), 1)
    return Model().eval(), (randn(12, 8, seed=0) * 0.3, boxes)
