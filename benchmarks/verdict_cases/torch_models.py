"""Small PyTorch models that are awkward to judge. Each class draws its own inputs."""

import ml_dtypes
import torch
from torch import nn
from torch.nn import functional


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.second = nn.Conv2d(8, 12, 3, stride=2)
        self.head = nn.Linear(12, 10)
        self.norm.running_mean.normal_(0, 0.3)
        self.norm.running_var.uniform_(0.2, 1)

    def forward(self, x):
        x = functional.relu(self.norm(self.first(x)))
        return self.head(functional.silu(self.second(x)).mean((2, 3)))

    def inputs(self):
        return [torch.randn(2, 3, 12, 12)]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.project = nn.Linear(32, 96)
        self.up = nn.Linear(32, 64)
        self.down = nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).reshape(1, 12, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(1, 12, 32)
        return x + self.down(functional.gelu(self.up(self.norm(x))))

    def inputs(self):
        return [torch.randn(1, 12, 32)]


class LongReductions(nn.Module):
    def forward(self, x):
        return x.sum(1), torch.softmax(x * 4, 1), torch.logsumexp(x, 1)

    def inputs(self):
        return [torch.rand(4, 4000) * torch.arange(1, 5)[:, None] / 2]


class NormWithLargeMean(nn.Module):
    def forward(self, x):
        return functional.group_norm(x, 2)

    def inputs(self):
        return [torch.randn(2, 4, 16, 16) + 30]


class Ranking(nn.Module):
    def forward(self, x, weights):
        scores = x @ weights
        return scores.argmax(1), torch.floor(scores * 4)

    def inputs(self):
        return [torch.randn(32, 16), torch.randn(16, 50)]


class WritesToInput(nn.Module):
    def forward(self, cache, x):
        cache[:, 2:6] = torch.tanh(x) * 3
        cache.mul_(0.9)
        return cache.sum(1)

    def inputs(self):
        return [torch.randn(6, 8), torch.randn(6, 4)]


class WritesToBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.randn(16))

    def forward(self, x):
        self.average.mul_(0.9).add_(x.mean(0) * 0.1)
        return x * torch.sigmoid(x)

    def inputs(self):
        return [torch.randn(32, 16)]


class Positions(nn.Module):
    def forward(self, tokens):
        present = (tokens % 5 != 0).long()
        return torch.cumsum(present, 1) * present + tokens * 3

    def inputs(self):
        return [torch.randint(0, 1000, (4, 24))]


def make(name, dtype, seed):
    torch.manual_seed(seed)
    model = globals()[name]().eval()
    inputs = model.inputs()
    if "float" in dtype:
        model = model.to(getattr(torch, dtype))
        inputs = [tensor.to(getattr(torch, dtype)) for tensor in inputs]
    return model, tuple(inputs)


def to_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return tensor.numpy()
