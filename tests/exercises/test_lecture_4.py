"""Exact values for the exercises of Lecture 4. The grader runs these same tests."""

from functools import cache
from math import inf, nan, prod

import pytest
import torch
from torch import tensor

from cis6270.grading.expect import expect
from lecture_4 import (
    conditional_unet,
    guidance,
    image_diffusion,
    masked_loss,
    reconstruction_metrics,
    storm_metrics,
    text_conditioning,
)

exercise = pytest.mark.exercise


@exercise("guide")
def test_guide_at_every_scale():
    for scale, want in ((0, 1), (0.5, 2), (1, 3), (2, 5), (-1, -1)):
        expect(guidance.guide, tensor([1.0]), tensor([3.0]), scale, want=[want])


def guided_at_scale_2(x, interval, rescale=0, count_items=False):
    """Three items, at the times 1, 2, 3 and with the labels 2, 1, 3. The null is -1."""
    items_in_each_call = []

    def model(x, t, condition):
        items_in_each_call.append(len(x))
        return condition[:, None] * x + t[:, None]

    guided = guidance.interval_guided(model, 2, -1, interval, rescale)
    answer = guided(x, tensor([1.0, 2, 3]), condition=tensor([2, 1, 3]))
    return {"answer": answer, "items in each call": items_in_each_call} if count_items else answer


POINTS = tensor([[1.0, 3], [0, 2], [2, 6]])
CONDITIONAL = [[3, 7], [2, 4], [9, 21]]  # what that model answers for them
GUIDED = [[6, 16], [2, 8], [17, 45]]


@exercise("interval_guided", part="mixing")
def test_guidance_at_all_times():
    expect(guided_at_scale_2, POINTS, (0, 9), want=GUIDED)
    expect(guided_at_scale_2, POINTS[:, :1], (0, 9), want=[[6], [2], [17]])


@exercise("interval_guided", part="interval")
def test_each_item_has_its_own_time():
    expect(guided_at_scale_2, POINTS, (2, 3), want=CONDITIONAL[:1] + GUIDED[1:])
    expect(guided_at_scale_2, POINTS, (1, 2), want=GUIDED[:2] + CONDITIONAL[2:])
    expect(guided_at_scale_2, POINTS, (4, 5), want=CONDITIONAL)


@exercise("interval_guided", part="one call")
def test_the_cost_of_guidance():
    want = {"answer": CONDITIONAL[:1] + GUIDED[1:], "items in each call": [5]}
    expect(guided_at_scale_2, POINTS, (1.5, 9), count_items=True, want=want)
    want = {"answer": CONDITIONAL, "items in each call": [3]}
    expect(guided_at_scale_2, POINTS, (4, 5), count_items=True, want=want)


@exercise("interval_guided", part="rescaling")
def test_rescaled_guidance():
    """The three ratios of deviations are 2/5, 1/3 and 3/7."""
    want = tensor(GUIDED) * tensor([[17 / 20], [5 / 6], [6 / 7]])
    expect(guided_at_scale_2, POINTS, (0, 9), rescale=0.25, want=want)


@exercise("estimate_shifts")
def test_estimate_shifts():
    expect(
        guidance.estimate_shifts, tensor([1.0, -2]), 0.8, 0.6, 3, want=([1.35, -2.7], [-1.8, 3.6])
    )


@exercise("drop_labels")
def test_drop_labels():
    labels, uniform = tensor([3, 1, 4, 5]), tensor([0.05, 0.5, 0.95, 0.0])
    expect(image_diffusion.drop_labels, labels, uniform, 0.1, 10, want=[10, 1, 4, 10])
    labels, uniform = tensor([3, 1, 4, 5]), tensor([0.125, 0.25, 0.5, 0.875])
    expect(image_diffusion.drop_labels, labels, uniform, 0.25, 7, want=[7, 1, 4, 5])


@exercise("nearest_neighbours")
def test_nearest_neighbours():
    queries, images = tensor([[0.0, 0], [10, 2]]), tensor([[10.0, 0], [9, 9], [3, 4]])
    queries, images = queries.view(2, 1, 1, 2), images.view(3, 1, 1, 2)
    expect(image_diffusion.nearest_neighbours, queries, images, want=([5, 2], [2, 0]))


@exercise("sinusoidal_embedding")
def test_sinusoidal_embedding():
    want = [[0, 0, 0, 1, 1, 1], [0.14112, 0.0299955, 0.0003, -0.989992, 0.99955, 1]]
    expect(conditional_unet.sinusoidal_embedding, tensor([0.0, 3]), 6, want=want)


def pattern(*shape):
    """Numbers between -1 and 1 that look random, and are the same on every machine."""
    count = prod(shape)
    return (0.7 * torch.arange(count).double() ** 2 + count).sin().view(shape)


def with_fixed_weights(network):
    for weight in network.double().parameters():
        weight.data.copy_(pattern(*weight.shape) / weight[0].numel() ** 0.5)
    return network


def two_pixels_hear(heads, d, present=(True, True, True), absent_hold=None):
    """From three tokens."""
    layer = with_fixed_weights(conditional_unet.CrossAttention(2, 3, heads, head_size=d))
    tokens, present = 2 * pattern(1, 3, 3), tensor([present])
    if absent_hold is not None:
        tokens[~present] = absent_hold
    heard = layer(2 * pattern(1, 2, 2), tokens, present)
    heard.sum().backward()
    gradients = [weight.grad for weight in layer.parameters() if weight.grad is not None]
    return {"heard": heard, "finite gradients": sum(bool(g.isfinite().all()) for g in gradients)}


def expect_to_hear(want, **options):
    expect(two_pixels_hear, want={"heard": [want], "finite gradients": 5}, atol=1e-4, **options)


WITHOUT_THE_SECOND = [[0.5569, -0.3717], [0.5572, -0.3727]]


@exercise("CrossAttention.forward", part="one head")
def test_one_head():
    expect_to_hear([[0.8282, 0.4178], [1.1422, -0.0417]], heads=1, d=3)


@exercise("CrossAttention.forward", part="several heads")
def test_two_heads():
    expect_to_hear([[1.0438, -0.0704], [1.0444, 0.6657]], heads=2, d=3)


@exercise("CrossAttention.forward", part="mask")
def test_an_absent_token():
    expect_to_hear(WITHOUT_THE_SECOND, heads=2, d=1, present=(True, False, True))


@exercise("CrossAttention.forward", part="NaN and no tokens")
def test_a_token_of_nan_and_no_token_at_all():
    expect_to_hear(WITHOUT_THE_SECOND, heads=2, d=1, present=(True, False, True), absent_hold=nan)
    expect_to_hear(
        [[0.9093, 0.4274], [0.9093, 0.4274]], heads=2, d=1, present=(False, False, False)
    )  # the bias


@cache
def small_unet(dim_mults, channels, top_skip, heeds_step):
    network = conditional_unet.UnetConvNextBlock(4, 1, dim_mults, channels, top_skip=top_skip)
    for name, weight in with_fixed_weights(network).requires_grad_(False).named_parameters():
        if name.endswith(".time.weight") and not heeds_step:
            weight.zero_()
    return network


def unet_output(dim_mults, sides, conditions=0, top_skip=True, heeds_step=False):
    """Its shape and its last three pixels, at dim = 4 and step 500."""
    condition = pattern(1, conditions, *sides) if conditions else None
    network = small_unet(dim_mults, 1 + conditions, top_skip, heeds_step)
    output = network(pattern(1, 1, *sides), tensor([500]), condition)
    return list(output.shape), output.flatten()[-3:]


def expect_pixels(want, dim_mults, sides, **options):
    expect(unet_output, dim_mults, sides, want=([1, 1, *sides], want), atol=1e-4, **options)


@exercise("UnetConvNextBlock.forward", part="one level")
def test_a_unet_of_one_level():
    expect_pixels([6.694, 6.5025, 6.7492], (1,), (4, 4))


@exercise("UnetConvNextBlock.forward", part="several levels")
def test_unets_of_two_and_three_levels():
    expect_pixels([4.2493, 3.8683, 3.7746], (1, 2), (4, 4), top_skip=False)
    expect_pixels([3.2197, 3.1715, 2.6754], (1, 2, 2), (8, 8))


@exercise("UnetConvNextBlock.forward", part="step and condition")
def test_a_unet_that_heeds_its_step_and_a_condition():
    expect_pixels([3.7694, 2.8496, 2.1256], (1, 2), (4, 4), conditions=2, heeds_step=True)


@exercise("UnetConvNextBlock.forward", part="any size")
def test_a_unet_on_odd_sides():
    expect_pixels([3.0534, 3.9832, 3.203], (1, 2), (3, 6))
    expect_pixels([3.382, 2.3194, 3.2568], (1, 1, 1, 1), (3, 5))


@exercise("masked_mean")
def test_masked_mean():
    values, mask = tensor([[1.0, 7, 3], [0, 5, 6]]), tensor([[1, 0, 1], [1, 0, 1]]).bool()
    expect(reconstruction_metrics.masked_mean, values, mask, want=[2, 3])


@exercise("masked_mean")
def test_masked_mean_with_nan_and_nothing_observed():
    values, mask = tensor([[[1, nan, 3]], [[4, 5, 6]]]), tensor([[[1, 0, 1]], [[0, 0, 0]]]).bool()
    expect(reconstruction_metrics.masked_mean, values, mask, want=[2, nan])
    expect(reconstruction_metrics.masked_mean, values, torch.ones_like(mask), want=[nan, 5])


@exercise("psnr")
def test_psnr():
    psnr, zeros = reconstruction_metrics.psnr, torch.zeros(2, 3)
    target, mask = tensor([[0.2, 0.2, 5], [0.02, -0.02, 0]]), tensor([True, True, False])
    expect(psnr, zeros, target, data_range=2, mask=mask, want=[20, 40])
    expect(psnr, zeros, tensor([[1.0, 1, 5], [0, 0, 0]]), data_range=30, want=[20, inf])


def two_images():
    """[1, 1, 8, 13] each, with 2 x 7 windows."""
    n = torch.arange(8 * 13).view(1, 1, 8, 13)
    target = n * n % 11
    return (target + n % 7 + n % 13 // 2).float(), target.float()


def three_windows():
    """A mask that leaves so many whole."""
    mask = torch.ones(1, 1, 8, 13, dtype=torch.bool)
    mask[..., :5] = False
    mask[..., 0, 12] = False
    mask[..., 3, 3] = True
    return mask


@exercise("ssim", part="windows")
def test_ssim():
    expect(reconstruction_metrics.ssim, *two_images(), data_range=100, want=[0.58872])


@exercise("ssim", part="mask")
def test_ssim_under_a_mask():
    ssim, mask = reconstruction_metrics.ssim, three_windows()
    expect(ssim, *two_images(), data_range=5, mask=mask, want=[0.48229])
    expect(ssim, *two_images(), data_range=5, mask=~mask, want=[nan])


def ssim_of_pressures(mask):
    x, y = (image + 101325 for image in two_images())
    single = reconstruction_metrics.ssim(x, y, data_range=5, mask=mask)
    double = reconstruction_metrics.ssim(x.double(), y.double(), data_range=5, mask=mask)
    return {"in float64": double, "float32 agrees": bool((single - double).abs() < 2e-3)}


@exercise("ssim", part="large values")
def test_ssim_of_large_values():
    for mask, want in ((None, 0.75941), (three_windows(), 0.75528)):
        expect(ssim_of_pressures, mask, want={"in float64": [want], "float32 agrees": True})


@exercise("crps")
def test_crps_is_fair():
    members = tensor([[0.0, 1], [1, 1], [5, 1]])
    expect(reconstruction_metrics.crps, members, tensor([2.0, 4]), want=[1 / 3, 3])
    expect(reconstruction_metrics.crps, tensor([0.0, 1, 3, 8]), tensor(2.0), want=1 / 3)


@exercise("rank_histogram", part="ranks")
def test_ranks():
    members, truth = tensor([[0.0, 5, 0, 3], [2, 1, 9, 4]]), tensor([1.0, 2, 3, 7])
    expect(reconstruction_metrics.rank_histogram, members, truth, want=[0, 3 / 4, 1 / 4])


def shares_keep_float64():
    members, truth = tensor([[0.0, 5]]).double(), tensor([1.0, 2]).double()
    return reconstruction_metrics.rank_histogram(members, truth).dtype == torch.float64


@exercise("rank_histogram", part="ranks")
def test_the_shares_have_the_dtype_of_the_members():
    expect(shares_keep_float64, want=True)


@exercise("rank_histogram", part="ties")
def test_tied_ranks():
    """The first case could have the ranks 0, 1 or 2, and the second 2 or 3."""
    members, truth = tensor([[0.0, 1], [0, 2], [4, 3]]), tensor([0.0, 3])
    want = [1 / 6, 1 / 6, 5 / 12, 1 / 4]
    expect(reconstruction_metrics.rank_histogram, members, truth, want=want)


@exercise("rank_histogram", part="undefined")
def test_undefined_ranks():
    histogram, sound, gappy = (
        reconstruction_metrics.rank_histogram,
        tensor([1.0, 2]),
        tensor([3, nan]),
    )
    expect(histogram, sound[None], gappy, want=[nan, nan])
    expect(histogram, gappy[None], sound, want=[nan, nan])
    expect(histogram, sound[None], gappy, tensor([False, False]), want=[nan, nan])
    expect(histogram, sound[None], gappy, tensor([True, False]), want=[0, 1])


@exercise("radial_profile")
def test_radial_profile():
    r = tensor([0, 3, 6, 9, 5, 10, 12, 15, 19.5, 25, 26, 27, 200, 210, 220, 230]).view(1, 1, 2, 8)
    wind = tensor([1.0, 2, 3, 6, 99, 10, 20, 30, 40, 7, 7, 7, 50, 50, 50, 50]).view(1, 1, 2, 8)
    expect(storm_metrics.radial_profile, wind, r, wind < 99, want=[[3, 25] + [nan] * 18])


@exercise("radial_profile")
def test_radial_profiles_of_two_storms_with_gaps():
    wind = tensor([[1, 2, 3, 6, nan], [5, 5, 5, nan, nan]]).view(2, 1, 1, 5)
    want = [[3] + [nan] * 19, [nan] * 20]
    expect(storm_metrics.radial_profile, wind, torch.ones(2, 1, 1, 5), wind.isfinite(), want=want)


@exercise("masked_mse")
def test_masked_mse_divides_by_the_total_weight():
    expect(masked_loss.masked_mse, torch.zeros(3), tensor([1, nan, 3]), tensor([1.0, 0, 1]), want=5)
    target, weight = tensor([[1.0, 2], [3, 4]]), tensor([[0.25, 0], [0.25, 0]])
    expect(masked_loss.masked_mse, torch.zeros(2, 2), target, weight, tensor([[7.0], [1]]), want=8)
    weight = tensor([[2.0, 0], [1, 2]])
    expect(masked_loss.masked_mse, torch.zeros(2, 2), target, weight, tensor([[2.0], [1]]), want=9)


@exercise("masked_mse")
def test_masked_mse_of_nothing_is_zero():
    expect(masked_loss.masked_mse, torch.zeros(2), torch.ones(2), torch.zeros(2), want=0)


def gradient_of_masked_mse(target, weight):
    """At a prediction of zeros."""
    prediction = torch.zeros_like(target, requires_grad=True)
    masked_loss.masked_mse(prediction, target, weight).backward()
    return prediction.grad


@exercise("masked_mse")
def test_the_gradient_of_masked_mse():
    expect(gradient_of_masked_mse, tensor([1, nan, 3]), tensor([1.0, 0, 1]), want=[-1, 0, -3])
    expect(gradient_of_masked_mse, tensor([1, nan, 3]), torch.zeros(3), want=[0, 0, 0])


@exercise("min_snr_factor")
def test_min_snr_factor():
    for kind, want in {"epsilon": [1, 0.25], "v": [0.5, 5 / 21], "x0": [1, 5]}.items():
        expect(masked_loss.min_snr_factor, tensor([1.0, 20]), 5.0, kind, want=want)
    expect(masked_loss.min_snr_factor, tensor([0.5, 3]), 2.0, "v", want=[1 / 3, 1 / 2])


@exercise("bag_of_words")
def test_bag_of_words():
    vectors = tensor([[[1.0, 2], [100, 100], [3, 6], [0, 1]], [[5, 5], [7, 7], [9, 9], [1, 0]]])
    present = tensor([[True, False, True, False], [False] * 4])
    expect(text_conditioning.bag_of_words, vectors, present, want=[[2, 4], [0, 0]])


@exercise("attention_maps", part="weights")
def test_one_pixel_hears_two_words():
    # The matches are 4 / 2 and 0, and softmax(2, 0) = (0.8808, 0.1192).
    keys, present = tensor([[[1.0, 1, 1, 1], [0, 0, 0, 0]]]), tensor([[True, True]])
    want = [[[[0.880797]], [[0.119203]]]]
    expect(text_conditioning.attention_maps, torch.ones(1, 1, 4), keys, present, 1, 1, want=want)


@exercise("attention_maps", part="heads")
def test_heads_are_averaged_after_their_softmax():
    # The first head has softmax(2, 0), and the second softmax(0, 0).
    keys, present = tensor([[[2.0, 0], [0, 0]]]), tensor([[True, True]])
    want = [[[[0.690399]], [[0.309601]]]]
    expect(text_conditioning.attention_maps, torch.ones(1, 1, 2), keys, present, 2, 1, want=want)


@exercise("attention_maps", part="padding")
def test_padding_is_not_heard():
    keys, present = tensor([[[-3.0], [5], [-3]]]), tensor([[True, False, True]])
    want = [[[[0.5]], [[0]], [[0.5]]]]
    expect(text_conditioning.attention_maps, torch.ones(1, 1, 1), keys, present, 1, 1, want=want)


@exercise("attention_maps", part="layout")
def test_pixels_are_in_reading_order():
    queries = tensor([50.0, 50, -50, -50, -50, -50]).reshape(1, 6, 1)
    keys, present = tensor([[[1.0], [-1]]]), tensor([[True, True]])
    want = [[[[1, 1, 0], [0, 0, 0]], [[0, 0, 1], [1, 1, 1]]]]
    expect(text_conditioning.attention_maps, queries, keys, present, 1, 2, want=want)
