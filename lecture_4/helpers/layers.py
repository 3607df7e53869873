"""Standard layers, in the forms that are quick on a CPU when memory is channels-last."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


def store_channels_last(network: nn.Module) -> None:
    """Keep each pixel's channels side by side in memory. No shape or value changes."""
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def as_rows(images: Tensor) -> Tensor:
    """[B, C, H, W] as [B, N, C], a row for each of the N = H W pixels. Nothing is copied."""
    return images.permute(0, 2, 3, 1).flatten(1, 2)


def as_images(rows: Tensor, like: Tensor) -> Tensor:
    """[B, N, C] as [B, C, H, W], with the height and width of `like`."""
    return rows.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


class PixelNorm(nn.LayerNorm):
    """Layer normalisation of each pixel's channels, for images [B, C, H, W]."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class PixelLinear(nn.Linear):
    """A 1 x 1 convolution, as one matrix product."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def affine_map(layer: nn.Module, inputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix [outputs, inputs] and the bias (None if it has none) of a linear layer.

    Normalised, pruned or wrapped in an adapter, a layer settles its matrix only as it is called,
    and `weight` is stale or a part of it. Such a layer is asked where it sends 0 and each axis.
    """
    if type(layer) is nn.Linear and isinstance(layer.weight, nn.Parameter):
        return layer.weight, layer.bias
    dtype = next(layer.parameters()).dtype
    axes_then_zero = torch.eye(inputs + 1, inputs, dtype=dtype, device=like.device)
    with torch.autocast(like.device.type, enabled=False):
        images = layer(axes_then_zero)
    return (images[:-1] - images[-1]).T.contiguous(), images[-1]


def attention_matrices(
    qkv: nn.Module, out: nn.Module, rows: Tensor, heads: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """W_q, W_k, W_v, W_o and the bias of an attention layer, to multiply `rows` [B, N, C].

    W_q is [C, heads d]. W_k is [B, C, heads d], a view for each image, which spares the product a
    transposed copy. W_v is [heads, C, d], W_o is [heads, d, C] and the bias is [C].
    """
    batch, _, channels = rows.shape
    w_q, w_k, w_v = affine_map(qkv, channels, rows)[0].chunk(3)  # [heads d, C] each
    w_o, bias = affine_map(out, len(w_v), rows)  # [C, heads d] and [C]
    device = rows.device.type
    can_mix = torch.compiler.is_compiling() or torch.amp.is_autocast_available(device)
    if can_mix and torch.is_autocast_enabled(device) and bias.dtype == torch.float32:
        # Autocast leaves sums alone, and a float32 bias would widen every map after it.
        bias = bias.to(torch.get_autocast_dtype(device))
    w_k = w_k.expand(batch, -1, -1).mT
    w_v = w_v.view(heads, -1, channels).mT
    return w_q.T, w_k, w_v, w_o.T.reshape(heads, -1, channels), bias


class DepthwiseConv2d(nn.Conv2d):
    """A size-preserving convolution with one filter for each channel.

    For a 7 x 7 filter, torch's CPU backward pass costs some 20 times its forward pass: oneDNN's
    quick kernel for the filter's gradient takes at most three columns. So on a CPU we ask for that
    gradient in three strips. Other devices, and torch.compile, get torch's own layer.
    """

    def __init__(self, channels: int, side: int) -> None:
        if side % 2 == 0:
            raise ValueError(f"only a filter of odd side preserves the size, not one of {side}")
        super().__init__(channels, channels, side, padding=side // 2, groups=channels)

    def forward(self, input: Tensor) -> Tensor:
        training_on_cpu = input.is_cpu and torch.is_grad_enabled()
        usual = input.ndim == 4 and len(input) > 0 and self.padding_mode == "zeros"
        if not (training_on_cpu and usual) or self.bias is None or torch.compiler.is_compiling():
            return super().forward(input)
        mixed = torch.is_autocast_enabled("cpu") and input.dtype != torch.float64
        dtype = torch.get_autocast_dtype("cpu") if mixed else self.bias.dtype
        return _Depthwise.apply(input.to(dtype), self.weight.to(dtype), self.bias.to(dtype))


class _Depthwise(torch.autograd.Function):
    generate_vmap_rule = True  # with `setup_context` and `jvp`, all that torch.func needs

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (x, weight), (d_x, d_weight, d_bias) = ctx.saved_tensors, tangents
        return _Depthwise.forward(d_x, weight, None) + _Depthwise.forward(x, d_weight, d_bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        side, of_x, of_weight = weight.shape[-1], None, None
        if ctx.needs_input_grad[0]:
            of_x = F.conv2d(gradient, weight.flip(2, 3), padding=side // 2, groups=len(weight))
        if ctx.needs_input_grad[1]:
            of_weight = _filter_gradient(x, gradient, side)
        return of_x, of_weight, gradient.sum(dim=(0, 2, 3))


def _filter_gradient(x: Tensor, gradient: Tensor, side: int) -> Tensor:
    """The gradient of depthwise filters [C, 1, side, side], a few of their columns at a time."""
    channels, reach = x.shape[1], side // 2

    def strip(maps: Tensor, columns: int, padding: int = 0) -> Tensor:
        shape = channels, 1, side, columns
        return conv2d_weight(maps, shape, gradient, padding=(reach, padding), groups=channels)

    if side <= 3 or x.shape[3] <= reach:
        return strip(x, side, reach)
    # The middle three columns read x as it is. Those on either side read it moved by two pixels.
    pixels = x.permute(0, 2, 3, 1)  # [B, H, W, C]
    zeros = torch.zeros_like(pixels[:, :, :reach])
    left = torch.cat([zeros, pixels[:, :, :-2]], dim=2).permute(0, 3, 1, 2)
    right = torch.cat([pixels[:, :, 2:], zeros], dim=2).permute(0, 3, 1, 2)
    return torch.cat([strip(left, reach - 1), strip(x, 3, 1), strip(right, reach - 1)], dim=3)
