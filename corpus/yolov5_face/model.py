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


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(8, 8, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.SiLU(),
            nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 1, bias=False),
            nn.BatchNorm2d(8),
            nn.SiLU(),
        )
        self.head = nn.Conv2d(16, 3 * 16, 1)
        r = torch.arange(6).float()
        self.register_buffer("cells", torch.stack((r.repeat(6, 1), r[:, None].repeat(1, 6)), -1)[None, None])
        self.register_buffer("priors", randn(1, 3, 1, 1, 2, seed=50).abs() * 10 + 4)

    def forward(self, x):
        keep, work = x.chunk(2, dim=1)
        f = torch.cat((keep, self.branch(work)), 1)
        f = f.view(1, 2, 8, 6, 6).transpose(1, 2).contiguous().view(1, 16, 6, 6)
        raw = self.head(f).view(1, 3, 16, 6, 6).permute(0, 1, 3, 4, 2).contiguous()
        p = torch.full_like(raw, 0)
        p[..., 0:5] = raw[..., 0:5].sigmoid()
        p[..., 15:16] = raw[..., 15:16].sigmoid()
        p[..., 5:15] = raw[..., 5:15]
        p[..., 0:2] = (p[..., 0:2] * 2.0 - 0.5 + self.cells) * 8.0
        p[..., 2:4] = (p[..., 2:4] * 2.0) ** 2 * self.priors
        for k in range(5, 15, 2):
            p[..., k : k + 2] = p[..., k : k + 2] * self.priors + self.cells * 8.0
        return p.view(1, -1, 16)


def build():
    return seeded(Model()), (randn(1, 16, 6, 6, seed=0),)
