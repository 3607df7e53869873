"""The ConvNeXt UNet, layer by layer as it is specified: the check on ours, and its speed peer.

It shares no code with the lecture. It reads a copy of our weights by name.
"""

import math

import torch
import torch.nn.functional as F


class PlainUnet:
    def __init__(self, network):
        self.dim, self.levels, self.top_skip = network.dim, len(network.widths), network.top_skip
        self.weights = {
            name: weight.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
            for name, weight in network.named_parameters()
        }

    def pair(self, name):
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def pointwise(self, name, x):
        weight, bias = self.pair(name)
        return F.conv2d(x, weight[..., None, None], bias)

    def norm(self, name, x):
        gain, bias = (part[:, None, None] for part in self.pair(name))
        variance = x.var(dim=1, unbiased=False, keepdim=True)
        return (x - x.mean(dim=1, keepdim=True)) / (variance + 1e-5).sqrt() * gain + bias

    def block(self, name, x, time):
        h = F.conv2d(x, *self.pair(f"{name}.depthwise"), padding=3, groups=x.shape[1])
        if name != "head":
            h = h + F.linear(F.gelu(time), *self.pair(f"{name}.time"))[:, :, None, None]
        if name != "encoder.0.first":
            h = self.norm(f"{name}.norm", h)
        h = F.gelu(F.conv2d(h, *self.pair(f"{name}.widen"), padding=1))
        h = F.conv2d(h, *self.pair(f"{name}.narrow"), padding=1)
        return h + (x if x.shape == h.shape else self.pointwise(f"{name}.shortcut", x))

    def attention(self, name, x):
        batch, _, height, width = x.shape
        qkv = self.pointwise(f"{name}.qkv", self.norm(f"{name}.norm", x))
        q, k, v = (part.reshape(batch, 4, 32, -1) for part in qkv.chunk(3, dim=1))
        context = torch.einsum("bhdn,bhen->bhde", k.softmax(dim=-1), v)
        mixed = torch.einsum("bhde,bhdn->bhen", context, q / math.sqrt(32))
        return x + self.pointwise(f"{name}.out", mixed.reshape(batch, 128, height, width))

    def stage(self, name, x, time):
        x = self.block(f"{name}.second", self.block(f"{name}.first", x, time), time)
        return self.attention(f"{name}.attention", x)

    def __call__(self, x, t):
        half = self.dim // 2
        j = torch.arange(half, dtype=x.dtype, device=x.device)
        rates = torch.exp(-math.log(10000) * j / (half - 1))
        time = torch.cat([(t[:, None] * rates).sin(), (t[:, None] * rates).cos()], dim=1)
        time = F.linear(F.gelu(F.linear(time, *self.pair("time_mlp.0"))), *self.pair("time_mlp.2"))
        skips = []
        for level in range(self.levels):
            x = self.stage(f"encoder.{level}", x, time)
            skips.append(x)
            if level < self.levels - 1:
                x = F.conv2d(x, *self.pair(f"down.{level}"), stride=2, padding=1)
        x = self.attention("middle.attention", self.block("middle.first", x, time))
        x = self.block("middle.second", x, time)
        for level in range(self.levels - 1):
            x = self.stage(f"decoder.{level}", torch.cat([x, skips.pop()], dim=1), time)
            x = F.conv_transpose2d(x, *self.pair(f"up.{level}"), stride=2, padding=1)
        if self.top_skip:
            x = torch.cat([x, skips.pop()], dim=1)
        return self.pointwise("out", self.block("head", x, time))
