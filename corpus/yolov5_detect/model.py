import numpy as np
import torch
from torch import nn


def randn(*shape, seed):
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


def seeded(model):
    """Default initialisation varies with the CPU and the release, so every weight is drawn here."""
    for seed, (name, tensor) in enumerate(model.state_dict().items(), 100):
        if tensor.is_floating_point() and name.endswith(("weight", "bias", "mean", "var")):
            values = randn(*tensor.shape, seed=seed) / 4
            tensor.copy_(values.abs() + 0.5 if name.endswith("var") else values)
    return model.eval()


class Level(nn.Module):
    def __init__(self, ch, side, step):
        super().__init__()
        self.side, self.step = side, step
        self.proj = nn.Conv2d(ch, 3 * 7, 1)
        r = torch.arange(side).float()
        cells = torch.stack((r.repeat(side, 1), r[:, None].repeat(1, side)), -1)
        self.register_buffer("cells", cells[None, None])
        self.register_buffer("priors", randn(1, 3, 1, 1, 2, seed=50).abs() * 10 + 4)

    def forward(self, f):
        raw = self.proj(f).view(1, 3, 7, self.side, self.side).permute(0, 1, 3, 4, 2).contiguous()
        p = raw.sigmoid()
        p[..., 0:2] = (p[..., 0:2] * 2.0 - 0.5 + self.cells) * self.step
        p[..., 2:4] = (p[..., 2:4] * 2.0) ** 2 * self.priors
        return p.view(1, -1, 7), raw


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = Level(8, 8, 8.0), Level(16, 4, 16.0)

    def forward(self, a, b):
        (box_a, raw_a), (box_b, raw_b) = self.fine(a), self.coarse(b)
        return torch.cat((box_a, box_b), 1), [raw_a, raw_b]


def build():
    return seeded(Model()), (randn(1, 8, 8, 8, seed=0), randn(1, 16, 4, 4, seed=1))
