"""The conditional UNet and its layers."""

import copy
import math

import pytest
import torch
from field_spies import checks_made
from helpers import close, double, python, reference, run_here
from hypothesis import given
from hypothesis import strategies as st
from plain_unet import PlainUnet
from torch import nn
from torch.nn.utils import parametrizations, prune

from cis6270.console import InputError
from lecture_4 import conditional_unet as cu
from lecture_4.helpers.layers import DepthwiseConv2d


@reference("unet")
def test_reference_network(case):
    with torch.device("cpu" if case.id == "forward" else "meta"):
        net = cu.UnetConvNextBlock(
            case.dim, case.out_channels, case.mults, case.in_channels, top_skip=False
        )
    if case.id != "forward":
        assert sum(weight.numel() for weight in net.parameters()) == case.want["total"]
        return
    for weight in net.double().parameters():
        n = weight.numel()
        weight.data.copy_(((0.7 * torch.arange(n).double() + n).sin() / n**0.25).view(weight.shape))
    y = net(
        (case.w * torch.arange(384).double()).sin().view(case.input_shape), torch.tensor(case.t)
    )
    close(cu.sinusoidal_embedding(double(case.t), case.dim), case.want["time_sinusoid"], case)
    close(y.flatten()[:8], case.want["output_first8"], case)
    close(y.sum(dim=(1, 2, 3)), case.want["sum_per_sample"], case)
    close(y.square().sum(), case.want["sum_of_squares"], case)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 1e-3)])
@pytest.mark.parametrize("mults, top_skip", [((1, 2, 4), True), ((1, 16), False)])
def test_outputs_and_gradients_against_the_plain_network(mults, top_skip, dtype, tolerance):
    net = cu.UnetConvNextBlock(8, 2, mults, 3, top_skip=top_skip).to(dtype)
    plain, x, t = (
        PlainUnet(net),
        torch.randn(2, 3, 8, 12, dtype=dtype).requires_grad_(),
        torch.tensor([3, 50]),
    )
    ours, theirs = net(x, t), plain(x, t)
    found = [ours, *torch.autograd.grad(ours.square().mean(), [x, *net.parameters()])]
    wanted = [theirs, *torch.autograd.grad(theirs.square().mean(), [x, *plain.weights.values()])]
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance / 10)


@given(st.integers(1, 19), st.integers(1, 19))
def test_any_image_size(height, width):
    with torch.no_grad():
        y = cu.UnetConvNextBlock(4, 1, (1, 2, 2), 2)(torch.ones(1, 2, height, width), torch.ones(1))
    assert y.shape == (1, 1, height, width)


def tiny():
    return cu.UnetConvNextBlock(4, 1, (1, 2), 3)


def test_an_odd_size_is_padded_with_zeros_below_and_to_the_right():
    net, k = cu.UnetConvNextBlock(4, 1, (1, 1, 1, 1), 2), torch.tensor([7])
    for height, width in ((5, 8), (8, 7), (6, 11)):
        x = torch.randn(1, 2, height, width)
        padded = torch.zeros(1, 2, 8, 8 * math.ceil(width / 8))
        padded[..., :height, :width] = x
        close(net(x, k), net(padded, k)[..., :height, :width].detach(), atol=1e-6)


def test_the_condition_follows_x_and_one_step_serves_a_batch():
    net, x = tiny().requires_grad_(False), torch.randn(2, 3, 4, 4)
    want = net(x, torch.tensor([9, 9]))
    for k in (torch.tensor(9), torch.tensor([9.0])):
        close(net(x[:, :1], k, condition=x[:, 1:]), want, atol=1e-6)
    with torch.inference_mode():
        assert torch.equal(net(x.clone(), torch.tensor([9, 9])), want)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float64], ids=str)
def test_inputs_of_any_type_meet_the_network_in_its_own(dtype):
    net, x, k = tiny(), torch.randint(3, (2, 3, 4, 4)), torch.tensor([1, 999])
    assert torch.equal(net(x[:, :1].to(dtype), k, x[:, 1:].to(dtype)), net(x.float(), k))


@pytest.mark.parametrize("dtype, gap", [(torch.float16, 0.004), (torch.bfloat16, 0.03)], ids=str)
def test_a_half_precision_network_trains_and_tells_late_steps_apart(dtype, gap):
    net, x, k = tiny(), torch.randn(1, 3, 4, 4).expand(2, -1, -1, -1), torch.tensor([998, 999])
    half = copy.deepcopy(net).to(dtype)
    y = half(x, k)
    close(y.float(), net(x, k).detach(), atol=gap)
    assert y.dtype == dtype and not torch.equal(y[0], y[1])  # in bfloat16, both steps are 1000
    y.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in half.parameters())


@pytest.mark.parametrize(
    "x, k, condition, says",
    [
        ((3, 4, 4), [1], None, r"x as \[B, C, H, W\]"),
        ((0, 3, 4, 4), [1], None, "none of them 0"),
        ((2, 3, 4, 4), [[1], [2]], None, r"steps as a tensor \[2\], not \[2, 1\]"),
        ((1, 3, 4, 4), [1, 2], None, r"steps as a tensor \[1\], not \[2\]"),
        ((2, 1, 4, 4), [1, 2], torch.ones(2, 2, 4, 5), r"condition as a tensor \[2, C, 4, 4\]"),
        ((2, 1, 4, 4), [1, 2], torch.ones(1, 2, 4, 4), "condition as a tensor"),
        ((2, 1, 4, 4), [1, 2], {"maps": torch.ones(2, 2, 4, 4)}, "not a dict"),
        ((2, 1, 4, 4), [1, 2], None, "takes 3 channels, but was given 1"),
    ],
)
def test_inputs_of_the_wrong_form_are_refused(x, k, condition, says):
    with pytest.raises(InputError, match=says):
        tiny()(torch.ones(x), torch.tensor(k), condition)


@pytest.mark.parametrize(
    "shape, says",
    [
        ((5, 1, (1,), 1), "dim must be even"),
        ((2, 1, (1,), 1), "at least 4"),
        ((4, 0, (1,), 1), "out_dim"),
        ((4, 1, (), 1), "dim_mults"),
        ((4, 1, (1, 1.5), 1), "dim_mults"),
        ((4, 1, (1,), 0), "channels"),
    ],
)
def test_an_impossible_network_is_refused(shape, says):
    with pytest.raises(InputError, match=says):
        cu.UnetConvNextBlock(*shape)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "normalise",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,  # these three set `weight` in a hook, as the layer is called
        nn.utils.spectral_norm,
        lambda layer: prune.custom_from_mask(layer, "weight", layer.weight > 0),
    ],
)
def test_normalised_layers_train_and_use_their_current_weights(normalise):
    net, x, k = tiny().double(), torch.randn(2, 3, 4, 4).double(), torch.tensor([3, 50])
    plain = PlainUnet(net)
    layers = {n: m for n, m in net.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    for layer in layers.values():
        normalise(layer)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        net(x, k).square().mean().backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in net.parameters())
    y = net.eval()(x, k)
    for name in plain.weights:
        owner, kind = name.rsplit(".", 1)
        layer = net.get_submodule(owner)
        if isinstance(layer, nn.Linear) and owner.endswith(("qkv", "attention.out")):
            layer(torch.zeros(layer.in_features).double())  # a call settles its weight
        plain.weights[name] = getattr(layer, kind)
    close(y, plain(x, k).detach(), atol=1e-10)


def test_an_adapter_around_the_attentions_layers_counts():
    net, x, k = tiny(), torch.randn(2, 3, 4, 4), torch.tensor([3, 50])
    merged, attention = copy.deepcopy(net), net.middle.attention
    adapter = nn.Linear(8, 8, bias=False)
    attention.out = nn.Sequential(attention.out, adapter)
    for weight in merged.middle.attention.out.parameters():
        weight.data = adapter.weight @ weight
    close(net(x, k), merged(x, k).detach(), atol=1e-6)


def test_second_derivatives_against_the_plain_network():
    net, k = tiny().double(), torch.tensor([3, 50])
    plain, x = PlainUnet(net), torch.randn(2, 3, 4, 6).double().requires_grad_()

    def penalty_gradients(model, weights):
        (slope,) = torch.autograd.grad(model(x, k).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *weights])

    wanted = penalty_gradients(plain, plain.weights.values())
    torch.testing.assert_close(penalty_gradients(net, net.parameters()), wanted)


@pytest.mark.filterwarnings("ignore:.*(performance drop|jit.script)")
def test_torch_func_against_the_plain_network():
    net, k = tiny().double(), torch.tensor([3])
    x, direction = torch.randn(2, 1, 3, 4, 4).double()

    def derivatives(model):
        slope = torch.func.grad(lambda x: model(x, k).square().sum())
        along = torch.func.jvp(lambda x: model(x, k), (x,), (direction,))
        return along, torch.func.vmap(slope)(torch.stack([x, direction]))

    torch.testing.assert_close(derivatives(net), derivatives(PlainUnet(net)))


@pytest.mark.parametrize("padding_mode", ["zeros", "circular"])
@pytest.mark.parametrize("shape", [(2, 3, 5, 6), (3, 5, 6), (0, 3, 5, 6)])
def test_the_depthwise_layer_is_torchs(shape, padding_mode):
    ours, x = DepthwiseConv2d(3, 7).double(), torch.randn(shape).double().requires_grad_()
    ours.padding_mode = padding_mode
    found, wanted = (
        [y, *torch.autograd.grad(y.square().sum(), [x, *ours.parameters()])]
        for y in (ours(x), nn.Conv2d.forward(ours, x))
    )
    torch.testing.assert_close(found, wanted)
    with pytest.raises(ValueError, match="odd side"):
        DepthwiseConv2d(3, 4)


@given(st.sampled_from([1, 3, 5, 7, 9, 11]), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_depthwise_gradients_for_any_filter_and_map(side, height, width, channels_last):
    ours = DepthwiseConv2d(5, side)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x, gradient = (torch.randn(2, 5, height, width).to(memory_format=layout) for _ in range(2))
    patches = nn.functional.unfold(x, side, padding=side // 2).view(2, 5, side**2, -1)
    wanted = torch.einsum("bckn,bcn->ck", patches, gradient.flatten(2)).view(5, 1, side, side)
    (found,) = torch.autograd.grad(ours(x), ours.weight, gradient)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_torch_compile_takes_the_network_as_one_graph():
    net, x, k = tiny(), torch.randn(2, 3, 5, 6), torch.tensor([3, 50])
    whole = torch.compile(net, fullgraph=True, backend="eager")
    found, wanted = (
        [y, *torch.autograd.grad(y.square().sum(), [*net.parameters()])]
        for y in (whole(x[:, :1], k, x[:, 1:]), net(x, k))
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_the_scripts_numbers(tmp_path, monkeypatch):
    checks, calls, forward = checks_made(monkeypatch), [], nn.Module.__call__

    def watched(module, *inputs):
        if hasattr(module, "top_skip"):
            calls.append((module, *inputs))
        return forward(module, *inputs)

    monkeypatch.setattr(nn.Module, "__call__", watched)
    report = run_here("lecture_4/conditional_unet.py", tmp_path, "--samples", 5, "--steps", 7)
    assert checks["parameters, as the original"] == (32_104_444, 32_104_444, 0)
    assert report["parameters, with the top skip"] == 32_153_068
    assert report["4 bands, 10 bands, 10 with ERA5"] == [10, 16, 25]
    assert (report["condition"], report["output, first 3"]) == ([5, 18, 64, 64], [3, 1, 64, 64])
    _, (network, x, k, condition) = calls  # the pass whose shapes are printed, then the storms'
    assert network.widths == [16, 32, 64] and network.top_skip and k.tolist() == [7] * 3
    assert x.shape == (3, 1, 64, 64) and condition[:, -1].unique().tolist() == [0, 1]

    hands = [report[f"k = {k}"] for k in (100, 101, 900)]
    close(
        hands,
        [[math.sin(k / 10000 ** (j / 3)) for j in range(4)] for k in (100, 101, 900)],
        atol=1e-5,
    )
    assert report["parameters of depthwise, 7 x 7"] == 16 * 49 + 16
    assert report["parameters of widen, 3 x 3"] == 16 * 32 * 9 + 32
    assert report["entries of the N x N matrix"] == [8**4, 32**4, 64**4, 192**4]
    assert report["times fewer products"] == [2, 32, 128, 1152]
    assert report["first"] == "[1, 16, 21, 21]  -> [1, 32, 21, 21]"
    assert report["down[1]"] == "[1, 16, 16, 16]  -> [1, 16, 8, 8]"
    assert report["decoder[0]"] == "[1, 64, 8, 8]    -> [1, 16, 8, 8]"


def test_both_attentions_by_hand():
    """Two pixels and d = 4. The first column of the keys favours the second pixel 3 to 1."""
    query, key = torch.zeros(2, 2, 4)
    query[0, 0], key[1, 0] = 2, math.log(3)
    value = torch.tensor([[4.0], [8.0]]).expand(2, 4)
    close(cu.softmax_attention(query, key, value), [7] * 4 + [6] * 4)
    close(cu.linear_attention(query, key, value), [7] * 4 + [0] * 4)


@pytest.mark.parametrize("channels", [5, 128])  # one for each order of the last product
def test_folded_attention_is_the_plain_layer(channels):
    plain, folded = cu.LinearAttention(channels).double(), cu.FoldedAttention(channels).double()
    folded.load_state_dict(plain.state_dict())
    x = torch.randn(2, channels, 3, 5).double()
    torch.testing.assert_close(folded(x), plain(x))


def test_under_autocast_attention_leaves_its_map_in_half_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert cu.FoldedAttention(4)(torch.randn(1, 4, 3, 3).bfloat16()).dtype == torch.bfloat16


def test_importing_the_network_loads_no_storms(tmp_path):
    code = "import sys, lecture_4.conditional_unet; print([m for m in sys.modules if 'storm' in m])"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "[]"
