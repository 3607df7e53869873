"""Random inputs for the exercises of Lecture 4. No handout holds this file."""

from math import inf, nan

import torch
from torch import Tensor, nn

from cis6270.grading.hidden import Cases, just_call, tensors_in
from cis6270.grading.public import standing_in
from cis6270.tensors import per_item
from lecture_4 import conditional_unet

SINGLE, DOUBLE = [torch.float32], [torch.float64]


def magnified(value):
    """So that tiny results too are compared digit by digit."""
    if isinstance(value, dict):
        return {name: magnified(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [magnified(item) for item in value]
    return value * 2.0**60 if isinstance(value, Tensor) and value.is_floating_point() else value


def precisely(exercise, part="", *, count, observe=just_call, tolerance=5e-9, gradients=()):
    """For large sizes and extreme values, in float64, where a cap, an epsilon or a cast shows.

    Plain numbers among the arguments are exact in float32, for `torch.tensor(number)` is fair.
    """

    def closely(function, arguments):
        return magnified(observe(function, arguments))

    return Cases(
        exercise, part, gradients, dtypes=DOUBLE, observe=closely, tolerance=tolerance, count=count
    )


def in_full_precision(exercise, part="", observe=just_call):
    """Where a constant rounded to float32 is fair, and the data rounded to it are not."""

    def nudged(function, arguments):
        name, first = next(iter(arguments.items()))
        one, other = (
            next(tensors_in(observe(function, arguments | {name: x})))
            for x in (first, first * (1 + 1e-12))
        )
        return {"the last digits of float64 inputs count": bool((one != other).any())}

    return Cases(exercise, part, dtypes=DOUBLE, observe=nudged, count=1)


def with_gaps(values, mask, junk=(nan, nan, inf, -inf)):
    """Junk at about half of the places outside the mask. The rest there keep their values."""
    filling = values.new_tensor(junk)[torch.randint(len(junk), values.shape)]
    return values.where(mask.bool() | (torch.rand(values.shape) < 0.5), filling)


def some_mask(draw, shape):
    """For each value, shared by the channels, or shared by the batch; as booleans or as floats."""
    mask = draw.mask(*draw.choice(shape, shape, (shape[0], 1, *shape[2:]), (1, *shape[1:])))
    return draw.choice(mask, mask, mask.to(draw.dtype))


# Section 4.1


@Cases("guide", gradients=["unconditional", "conditional"])
def two_predictions(draw):
    shape = draw.shape(ranks=(1, 2, 3, 4))
    return {
        "unconditional": draw.normal(*shape),
        "conditional": draw.normal(*shape),
        "scale": draw.each(draw.number(1.5, 8), 0, draw.number(0.1, 0.9), 1, draw.number(-2, -1)),
    }


@precisely("guide", gradients=["unconditional", "conditional"], count=4)
def extreme_predictions(draw):
    shape, size = draw.each((1100, 2), (2, 3, 5, 7)), draw.each(1e6, 1e-9, 1, 1)
    return {
        "unconditional": size * draw.normal(*shape),
        "conditional": size * draw.normal(*shape),
        "scale": draw.each(150.5, -40, 1 + 2**-20, 2**-20),
    }


class Watched(nn.Module):
    """A model whose answer depends on each item's x, t and condition, and that notes its calls."""

    def __init__(self, unit=1):
        super().__init__()
        self.labels, self.sizes, self.unit = nn.Embedding(6, 1), [], unit

    def forward(self, x, t, condition):
        self.sizes.append(len(x))
        if condition.ndim == 1:
            condition = per_item(self.labels(condition), x)
        elif condition.shape != x.shape:
            condition = per_item(condition.flatten(1).mean(dim=1), x)
        return self.unit * ((x + condition).sin() + x * (2 + condition * per_item(t, x) / 8))


def guidance_case(draw, interval=(0, inf), rescale=0.0, least=2):
    shape = (draw.batch_size, *(draw.side(least, 4) for _ in range(draw.each(1, 3, 2))))
    labelled = draw.index % 2 == 0
    return {
        "model": draw.network(Watched()),
        "scale": draw.choice(draw.number(1.5, 4), draw.number(0.2, 0.7), 3),
        "null": draw.choice(0, 5, 5) if labelled else draw.choice(0, -1, 0.5),
        "interval": interval,
        "rescale": rescale,
        "x": draw.normal(*shape),
        "t": draw.whole(1, 6, shape[0]).to(draw.each(draw.dtype, draw.dtype, torch.long)),
        "condition": draw.whole(0, 5, shape[0]) if labelled else draw.normal(*shape),
    }


def guided_answers(function, arguments):
    """Asked twice, as by a sampler: a wrapper must keep nothing from one call to the next."""
    *settings, x, t, condition = arguments.values()
    guided = function(*settings)
    again = slice(None if len(x) % 2 else 2)  # as many items as before, or fewer
    later = x[again].flip(0), 7 - t[again]
    return {
        "the guided prediction": guided(x, t, condition=condition),
        "the prediction at a second call": guided(*later, condition=condition.flip(0)[again]),
    }


def answers_and_cost(function, arguments):
    answers, sizes = guided_answers(function, arguments), arguments["model"].sizes
    cost = {"the number of calls of the model": len(sizes), "the number of items asked": sum(sizes)}
    return answers | cost


def guidance_part(part, observe=guided_answers):
    return Cases(
        "interval_guided", part, gradients=["x", "condition", "model"], observe=observe, count=6
    )


def some_interval(draw):
    return draw.each((2, 4), (3, 6), (1.5, 3), (0, 0.5), (4, 5), (3, 3))


@guidance_part("mixing")
def guided_throughout(draw):
    case = guidance_case(draw, least=1)
    if draw.index == 2:  # single numbers, as in the lecture
        case["x"] = draw.normal(draw.batch_size, 1)
    return case | {"scale": {3: 1, 4: 0}.get(draw.index, case["scale"])}


@guidance_part("interval")
def guided_at_some_times(draw):
    return guidance_case(draw, some_interval(draw))


@guidance_part("one call", answers_and_cost)
def guided_at_least_cost(draw):
    case = guidance_case(draw, some_interval(draw))
    return case | {"scale": {0: 1, 1: 0}.get(draw.index, case["scale"])}


@guidance_part("rescaling")
def guided_and_rescaled(draw):
    interval = (1.5, 4.5) if draw.index in (0, 3) else (0, inf)
    return guidance_case(draw, interval, rescale=draw.each(0.7, 1, draw.number(0.1, 0.4)), least=3)


def crowded_case(draw, size, scale, interval=(-inf, inf), rescale=0.0, unit=1):
    """Conditions that have not the shape of x, and times below 0 and above 1000."""
    case = guidance_case(draw, interval, rescale) | {"model": draw.network(Watched(unit))}
    t = draw.uniform(-1, 7, size)
    t[0] = 2000
    x, condition = draw.normal(size, 2, *draw.each((3,), (2, 1, 2))), draw.normal(size, 2)
    condition[1] = case["null"]
    return case | {"scale": scale, "x": x, "t": t, "condition": condition}


def guidance_precisely(part, count, observe=guided_answers):
    return precisely("interval_guided", part, count=count, observe=observe)


@guidance_precisely("mixing", count=2)
def guided_to_extremes(draw):
    return crowded_case(draw, draw.each(300, 3), scale=draw.each(60.5, -2.5))


@guidance_precisely("interval", count=1)
def times_at_the_ends(draw):
    case = crowded_case(draw, 9, scale=3, interval=(2.5, 4))
    case["t"][:4] = case["t"].new_tensor([2.5 - 1e-11, 2.5 + 1e-11, 4 - 1e-11, 4 + 1e-11])
    return case


@guidance_precisely("one call", count=1, observe=answers_and_cost)
def many_items_in_one_call(draw):
    return crowded_case(draw, 1100, scale=3, interval=(0, 6))


@guidance_precisely("rescaling", count=3)
def rescaled_from_afar(draw):
    scale, rescale = draw.each((500, 1), (-2.5, 2**-12), (0.5, 0.75))
    return crowded_case(draw, 71, scale, (1, 6), rescale, unit=draw.each(1, 1e4, 0.01))


@precisely("interval_guided", "rescaling", count=1, observe=guided_answers, tolerance=2e-4)
def tiny_deviations(draw):
    return crowded_case(draw, 4, scale=3, rescale=0.75, unit=1e-7)


@Cases("estimate_shifts", gradients=["gradient"])
def gradients_and_levels(draw):
    gradient = draw.normal(*draw.shape())
    a, sigma = (per_item(draw.uniform(0.2, most, len(gradient)), gradient) for most in (1, 3))
    if draw.index % 4 == 3:
        a, sigma = draw.number(0.2, 1), draw.number(0.2, 3)
    return {
        "gradient": gradient,
        "a": a,
        "sigma": sigma,
        "scale": draw.each(draw.number(1.5, 5), 2, draw.number(-1, 0.8), 0, 1),
    }


@precisely("estimate_shifts", gradients=["gradient"], count=4)
def extreme_levels(draw):
    """Nearly all noise, and nearly none. One of the two sizes may be a float and the other not."""
    gradient = draw.each(1e5, 1, 1e-9) * draw.normal(draw.each(1100, 3), 2, 3)
    sizes = per_item(draw.uniform(0.5, 1, len(gradient)), gradient)
    a, sigma = draw.each(
        (1e-9 * sizes, 1.0), (1.0, 500 * sizes), (sizes, 1e-9 * sizes), (2.0**-30, 2.0**-20)
    )
    return {"gradient": gradient, "a": a, "sigma": sigma, "scale": draw.each(2.5, 150, -40)}


# Section 4.2


def result_and_whether_a_copy(function, arguments):
    result = just_call(function, arguments)
    shared = isinstance(result, Tensor) and result.data_ptr() == arguments["labels"].data_ptr()
    return {"the result": result, "the result is a copy": not shared}


@Cases("drop_labels", dtypes=SINGLE, observe=result_and_whether_a_copy, tolerance=0)
def labels_and_chances(draw):
    size = draw.each(40, 1, 2100, 7)
    nudge = draw.whole(-1, 1, size) * 2**-23  # so that some equal the share, and some nearly do
    return {
        "labels": draw.whole(0, draw.each(9, 9, 99_999), size),
        "uniform": (draw.whole(0, 15, size) / 16 + nudge).abs(),
        "share": draw.each(0.25, 0.1, 0.0, 0.75, 1.0, 2**-12, 0.5),
        "null": draw.each(10, 12, 0, 37, 10, -1),
    }


@Cases("nearest_neighbours")
def queries_and_images(draw):
    batch, *shape = draw.shape(ranks=(4, 2, 3))
    shape[-1] += 4  # with so many pixels no distance is near 0, where ways to compute it differ
    count = draw.each(9, batch, 30, 1, 5)
    return {"queries": draw.normal(batch, *shape), "images": draw.normal(count, *shape)}


@Cases("nearest_neighbours", dtypes=DOUBLE, tolerance=2e-5, count=4)
def copies_and_crowds(draw):
    batch, count, pixels = draw.each((8, 5000, 6), (1100, 7, 6), (2, 3, 5000), (6, 6, 9))
    queries, images = draw.normal(batch, pixels), draw.normal(count, pixels)
    if draw.index == 0:
        queries[:4] = images[[0, 1500, -2, -1]]
    if draw.index == 3:  # far from 0, where float32 has too few digits for the gaps
        queries, images = 1e4 + queries, 1e4 + images
    return {"queries": queries, "images": images}


@in_full_precision("nearest_neighbours")
def a_few_images(draw):
    return {"queries": draw.normal(3, 5), "images": draw.normal(4, 5)}


# Section 4.3


@Cases("sinusoidal_embedding", tolerance=2e-3)  # float32 rounds an angle of 1000 by 1e-4
def steps_and_widths(draw):
    t = draw.uniform(0, draw.each(1000, 10), draw.batch_size)
    return {"t": t.round() if draw.index % 3 == 0 else t, "dim": draw.each(8, 6, 32, 4, 48)}


@Cases("sinusoidal_embedding", dtypes=DOUBLE, tolerance=1e-5, count=2)
def many_steps_and_hands(draw):
    return {"t": draw.uniform(-3, 3, draw.each(1100, 3)), "dim": draw.each(10, 1030)}


def fastest_hand(function, arguments):
    """Its speed is 1 however the speeds are rounded."""
    return just_call(function, arguments)[:, :: arguments["dim"] // 2]


@precisely("sinusoidal_embedding", count=1, observe=fastest_hand)
def late_steps(draw):
    return {"t": draw.uniform(0, 50_000, 8), "dim": 8}


def attention_case(draw, heads, masked=False):
    """Masks are tried at d = 1, so that a forgotten root of d does not cost their marks too."""
    batch, pixels, count = draw.batch_size, draw.side(), draw.side(2, 6)
    channels, token_size = draw.side(2, 6), draw.side(2, 6)
    head_size = 1 if masked else draw.side(2, 5)
    layer = conditional_unet.CrossAttention(channels, token_size, heads, head_size)
    present = draw.mask(batch, count, share=0.5 if masked else 1)
    present[torch.arange(batch), draw.whole(0, count - 1, batch)] = True
    return {
        "self": draw.network(layer),
        "rows": 2 * draw.normal(batch, pixels, channels),
        "tokens": 2 * draw.normal(batch, count, token_size),
        "present": present,
    }


def attention_part(part):
    return Cases("CrossAttention.forward", part, gradients=["self", "rows", "tokens"], count=4)


@attention_part("one head")
def one_head(draw):
    return attention_case(draw, heads=1)


@attention_part("several heads")
def several_heads(draw):
    return attention_case(draw, heads=draw.side(2, 4))


@attention_part("mask")
def absent_tokens(draw):
    return attention_case(draw, heads=draw.side(1, 4), masked=True)


@attention_part("NaN and no tokens")
def failed_tokens(draw):
    case = attention_case(draw, heads=draw.side(1, 4), masked=True)
    case["present"][0] &= draw.each(False, True)
    if draw.index % 3:
        case["tokens"] = with_gaps(case["tokens"], case["present"][:, :, None])
    return case


def large_attention_case(draw, heads, head_size, batch, pixels, count):
    return {
        "self": draw.network(conditional_unet.CrossAttention(3, 4, heads, head_size)),
        "rows": 2 * draw.normal(batch, pixels, 3),
        "tokens": 2 * draw.normal(batch, count, 4),
        "present": torch.ones(batch, count, dtype=torch.bool),
    }


@precisely("CrossAttention.forward", "one head", count=3)
def many_pixels_or_tokens(draw):
    case = large_attention_case(draw, 1, 4, *draw.each((1, 1100, 2), (1, 2, 1100), (70, 2, 1)))
    case["tokens"][0, 0] = 0  # and yet present
    return case


@precisely("CrossAttention.forward", "several heads", count=1)
def many_large_heads(draw):
    return large_attention_case(draw, 9, 256, 1, 2, 3)


@precisely("CrossAttention.forward", "mask", count=1)
def huge_matches(draw):
    """For some pixels, every token that is present has a match far below 0."""
    case = large_attention_case(draw, 2, 1, 3, 8, 4)
    case["present"] = torch.tensor([[0, 1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 1]]).bool()
    return case | {"rows": 1e6 * case["rows"]}


class QuickStage(nn.Module):
    """Stands for a stage, at a tenth of its cost."""

    def __init__(self, c_in, c_out, time_dim, norm=True):
        super().__init__()
        self.mix, self.time = nn.Conv2d(c_in, c_out, 3, padding=1), nn.Linear(time_dim, c_out)

    def forward(self, x, embedding):
        return (self.mix(x) + self.time(embedding)[:, :, None, None]).tanh()


class TimelessStage(QuickStage):
    """Ignores the embedding, so that a wrong one costs only the part that is about it."""

    def forward(self, x, embedding):
        return super().forward(x, embedding.new_zeros(embedding.shape))


def unet_case(draw, mults, sides, conditions=0, top_skip=True, stage=TimelessStage, batch=None):
    batch, channels = batch or draw.each(2, 1, 3), draw.side(1, 2)
    with (
        standing_in(conditional_unet, "Stage", stage),
        standing_in(conditional_unet, "MiddleStage", stage),
    ):
        network = conditional_unet.UnetConvNextBlock(
            draw.each(4, 6), draw.side(1, 3), mults, channels + conditions, top_skip=top_skip
        )
    return {
        "self": draw.network(network),
        "x": draw.normal(batch, channels, *sides),
        "time": draw.whole(1, 1000, batch),
        "condition": draw.normal(batch, conditions, *sides) if conditions else None,
    }


def unet_part(part, count, gradients=("self", "x"), dtypes=SINGLE + DOUBLE):
    return Cases("UnetConvNextBlock.forward", part, gradients, dtypes=dtypes, count=count)


@unet_part("one level", count=2)
def one_level(draw):
    mults, sides = draw.each(((1,), (4, 4)), ((2,), (6, 6)))
    return unet_case(draw, mults, sides, top_skip=draw.each(True, False))


@unet_part("several levels", count=2)
def several_levels(draw):
    return unet_case(draw, draw.each((1, 2), (1, 2, 2)), (8, 8), top_skip=draw.each(False, True))


@unet_part("step and condition", count=1, dtypes=SINGLE)
def steps_and_null_conditions(draw):
    case = unet_case(draw, (1, 2), (4, 4), draw.side(1, 3), top_skip=False, stage=QuickStage)
    return case | {"condition": 0 * case["condition"]}


@precisely(
    "UnetConvNextBlock.forward", "step and condition", gradients=["self", "x", "condition"], count=1
)
def any_steps_and_conditions(draw):
    case = unet_case(draw, (1, 1, 1, 1), (8, 8), conditions=2, stage=QuickStage, batch=35)
    case["x"][0] *= 1000
    case["condition"][1] *= 1000
    time = draw.uniform(0, 4000, 35)
    time[2:4] = torch.tensor([0, 0.25])
    return case | {"time": time}


@unet_part("any size", count=4)
def odd_sizes(draw):
    mults, sides = draw.each(
        ((1, 2, 1), (4, 3)), ((1, 1, 1, 1, 1), (1, 67)), ((1, 2), (5, 6)), ((1,), (3, 5))
    )
    return unet_case(draw, mults, sides, draw.each(2, 0, 0), top_skip=draw.index != 2)


# Section 4.4


@Cases("masked_mean", count=16)
def values_and_masks(draw):
    shape = draw.shape(ranks=(4, 2, 3))
    values, mask = draw.normal(*shape).round(decimals=draw.each(0, 3)), some_mask(draw, shape)
    if draw.index == 7:
        return {"values": values, "mask": None}
    if draw.index % 5 == 0:
        mask[0] = 0
    return {"values": with_gaps(values, mask), "mask": mask}


@precisely("masked_mean", count=3)
def extreme_values(draw):
    shape = draw.each((1100, 5), (2, 1, 70, 71), (4, 9))
    values, mask = draw.each(1e9, 1e-9, 1) * draw.uniform(-1, 2, *shape), draw.mask(*shape)
    if draw.index == 2:  # observed, and so not to be passed over
        values[:2, 0], mask[:2, 0] = torch.tensor([nan, inf]), True
    return {"values": with_gaps(values, mask), "mask": mask}


def with_keywords(function, arguments):
    prediction, target, data_range, mask = arguments.values()
    return function(prediction, target, data_range=data_range, mask=mask)


def some_range(draw):
    """One for the batch, or one for each item."""
    return draw.each(2, draw.uniform(0.5, 3, draw.batch_size), 1.0, 255.0, draw.number(3, 50))


@Cases("psnr", observe=with_keywords)
def predictions_and_targets(draw):
    shape = draw.shape(ranks=(4, 2, 3))
    target, mask = draw.normal(*shape), some_mask(draw, shape)
    prediction = target + draw.uniform(0.05, 0.3, *shape) * draw.normal(*shape).sign()
    if draw.index == 3:
        prediction[0] = target[0]
    if draw.index == 4:
        mask[0] = 0
    masked = draw.index % 4 != 3
    return {
        "prediction": prediction,
        "target": with_gaps(target, mask) if masked else target,
        "data_range": some_range(draw),
        "mask": mask if masked else None,
    }


@Cases("psnr", dtypes=DOUBLE, observe=with_keywords, tolerance=1e-6, count=3)
def tiny_and_huge_errors(draw):
    shape = draw.each((3, 2, 5), (1100, 4), (2, 1, 70, 71))
    target = draw.normal(*shape)
    return {
        "prediction": target + draw.each(1e-11, 1e4, 1e-6) * draw.normal(*shape),
        "target": target,
        "data_range": draw.each(2, 0.5, 2**-14),
        "mask": draw.each(None, None, draw.mask(*shape)),
    }


def ssim_case(draw, contrast, least=7):
    """Dim and bright. Only at a low contrast does 49 / 48 matter, for it nearly cancels."""
    shape = draw.batch_size, draw.side(1, 3), draw.side(least, 11), draw.side(least, 11)
    data_range = some_range(draw)
    unit = torch.as_tensor(data_range, dtype=draw.dtype).reshape(-1, 1, 1, 1)
    target = draw.each(0.5, 0.02, 0.2) + contrast * draw.normal(*shape)
    prediction = 0.7 * target + contrast * draw.normal(*shape)
    return {
        "prediction": unit * prediction,
        "target": unit * target,
        "data_range": data_range,
        "mask": None,
    }


@Cases("ssim", "windows", observe=with_keywords, count=6)
def whole_images(draw):
    return ssim_case(draw, contrast=draw.each(0.02, 0.15))


@in_full_precision("psnr", observe=with_keywords)
def a_few_predictions(draw):
    return ssim_case(draw, contrast=0.2)


@in_full_precision("ssim", "windows", observe=with_keywords)
def a_few_windows(draw):
    return ssim_case(draw, contrast=0.2)


@precisely("ssim", "windows", observe=with_keywords, tolerance=1e-5, count=3)
def opposed_images(draw):
    """Scores below 0, pixels below 0 and beyond the range, flat patches, and a single window."""
    shape = draw.each((1, 1, 70, 23), (66, 1, 7, 7), (1, 5, 7, 9))
    unit = draw.each(1, 2**-20, 256)
    target = unit * (draw.each(3, -0.5, 0.1) + draw.normal(*shape))
    prediction = target.mean() * 2 - target + unit * 0.3 * draw.normal(*shape)
    if draw.index == 0:
        prediction[..., :9, :9], target[..., :9, :9] = 2, 2.5
    return {"prediction": prediction, "target": target, "data_range": unit, "mask": None}


@Cases("ssim", "mask", observe=with_keywords, count=6)
def images_with_gaps(draw):
    case = ssim_case(draw, contrast=0.4, least=8)
    batch, channels, *sides = case["target"].shape
    mask = draw.mask(*draw.each((batch, 1), (batch, channels), ()), *sides, share=0.99)
    mask[..., 0, 1] = False
    if draw.index == 3:
        mask[0, :, :, 4::7] = False  # every window holds one of these columns
    if draw.index == 4:
        mask[0, 0] = False  # the other channels still count
    mask = draw.each(mask, mask, mask, mask, mask.to(draw.dtype))
    return case | {"target": with_gaps(case["target"], mask), "mask": mask}


@in_full_precision("ssim", "mask", observe=with_keywords)
def a_few_whole_windows(draw):
    case = ssim_case(draw, contrast=0.2, least=8)
    return case | {"mask": torch.arange(case["target"].shape[-1]) > 0}


def in_both_precisions(function, arguments):
    """A fact, since no two ways of losing the digits give the same wrong number."""
    doubled = {name: arguments[name].double() for name in ("prediction", "target")}
    exact = with_keywords(function, arguments | doubled)
    agree = ((with_keywords(function, arguments) - exact).abs() < 2e-3).all()
    return {"the result in float64": exact, "float32 gives nearly the same": bool(agree)}


@Cases("ssim", "large values", dtypes=SINGLE, observe=in_both_precisions, count=2)
def pressures(draw):
    weather = 5 * draw.normal(2, 2, 8, 10)
    levels = torch.tensor([[101325, 290], [50000, 101325]])[:, :, None, None]
    return {
        "prediction": levels + weather + 4 * draw.normal(*weather.shape),
        "target": levels + weather,
        "data_range": 10.0,
        "mask": draw.each(None, (torch.arange(10) < 8).expand(weather.shape)),
    }


@Cases("crps")
def ensembles(draw):
    shape = draw.shape(ranks=(1, 4, 2, 3))[: 0 if draw.index == 6 else None]
    members = draw.normal(draw.each(4, shape[0] if shape else 3, 2, 9, 1), *shape)
    return {"members": members.round(decimals=draw.each(3, 3, 0)), "target": draw.normal(*shape)}


@precisely("crps", tolerance=2e-6, count=4)
def extreme_ensembles(draw):
    count, cases = draw.each((130, 2), (3, 5000), (5, 4), (2, 9))
    values = draw.each(1, 1e6, 1e-9, 1) * draw.normal(count + 1, cases)
    if draw.index == 3:  # far from 0, where float32 has too few digits for the gaps
        values += 1e5
    return {"members": values[1:], "target": values[0]}


@in_full_precision("crps")
def a_few_members(draw):
    return {"members": draw.normal(4, 6), "target": draw.normal(6)}


def in_any_float(function, arguments):
    """So that a wrong dtype costs only the first part."""
    shares = just_call(function, arguments)
    return shares.double() if isinstance(shares, Tensor) else shares


def ranks_case(draw, tied=False):
    shape = draw.shape(ranks=(4, 1, 2))
    values = draw.normal(1 + draw.each(4, 9, 1, 2, 5), *shape)
    values = values.round().clamp(min=0) if tied else values
    mask = draw.mask(*shape)
    mask.view(-1)[0] = True
    if draw.index % 2:
        return {"members": values[1:], "truth": with_gaps(values[0], mask), "mask": mask}
    return {"members": values[1:], "truth": values[0], "mask": None}


@Cases("rank_histogram", "ranks", count=8)
def distinct_members(draw):
    return ranks_case(draw)


@Cases("rank_histogram", "ties", observe=in_any_float, count=8)
def tied_members(draw):
    return ranks_case(draw, tied=True)


def ranks_precisely(part):
    return Cases(
        "rank_histogram", part, dtypes=DOUBLE, observe=in_any_float, tolerance=1e-5, count=2
    )


@ranks_precisely("ranks")
def many_members_or_cases(draw):
    values = draw.normal(*draw.each((261, 9), (4, 5000)))
    values[0, 0] = 9  # above them all
    return {"members": values[1:], "truth": values[0], "mask": None}


@ranks_precisely("ties")
def nearly_tied_members(draw):
    shape = draw.each((41, 12), (5, 1100))
    values = draw.whole(-1, 1, *shape) + 1e-13 * draw.whole(0, 1, *shape).double()
    values[:, 0] = -1
    return {"members": values[1:], "truth": values[0], "mask": None}


@Cases("rank_histogram", "undefined", observe=in_any_float, count=8)
def undefined_ranks(draw):
    """Every fourth case is sound, with an infinity, so that NaN is not always the answer."""
    case = ranks_case(draw)
    if draw.index % 4 == 0:
        case["members"][-1].view(-1)[0] = nan
    elif draw.index % 4 == 1:
        case["truth"].view(-1)[0] = nan
    elif draw.index % 4 == 2:
        case["mask"] = torch.zeros(case["truth"].shape, dtype=torch.bool)
    else:
        case["members"] = with_gaps(case["members"], case["mask"])
        (case["truth"] if draw.index == 3 else case["members"]).view(-1)[0] = inf
    return case


# Sections 4.5 and 4.6


@Cases("radial_profile", count=6)
def winds_and_distances(draw):
    shape = draw.each(3, 1, 2), 1, draw.side(10, 13), draw.side(10, 13)
    wind, mask = draw.uniform(0, 60, *shape), draw.mask(*shape, share=0.8)
    r = 2.5 * draw.whole(0, 95, *shape).to(draw.dtype)  # a quarter lie on the rings' borders
    r = r + (r % 10 > 0) * draw.uniform(-2, 2, *shape)
    return {"wind": with_gaps(wind, mask) if draw.index % 2 else wind, "r": r, "mask": mask}


@precisely("radial_profile", count=2)
def large_storms(draw):
    """Winds of 0 and below, and distances just short of a border or far beyond the last."""
    shape = draw.each((1, 1, 70, 71), (66, 1, 3, 8))
    wind = draw.uniform(-200, 400, *shape) * draw.mask(*shape, share=0.9)
    rings = draw.whole(0, draw.each(21, 3), *shape).double()
    r = (10 * rings - 1e-9 * draw.mask(*shape).double()).abs().where(rings < 21, 2565)
    wind[rings == 2] = 0
    return {"wind": wind, "r": r, "mask": draw.mask(*shape, share=0.9)}


@Cases("masked_mse", gradients=["prediction"], count=16)
def gappy_targets(draw):
    shape = draw.shape(ranks=(4, 2, 4, 1, 3))
    seen = some_mask(draw, shape) if len(shape) > 1 else draw.mask(*shape)
    seen.view(-1)[0] = 1
    weak = seen * draw.uniform(0.05, 2, *seen.shape)
    weight = draw.each(seen, weak, 0.4 * weak / weak.sum() / seen.expand(shape).numel() ** 0.25)
    weight = 0 * weak if draw.index == 3 else weight
    target = with_gaps(draw.normal(*shape), weight > 0, junk=[nan])
    factors = per_item(draw.uniform(0.1, 3, shape[0]), target)
    return {
        "prediction": draw.normal(*shape),
        "target": target,
        "weight": weight,
        "factor": draw.each(factors, factors, 1, draw.number(0.2, 3)),
    }


@precisely("masked_mse", gradients=["prediction"], count=3)
def extreme_errors_and_weights(draw):
    shape = draw.each((1100, 2), (2, 1, 70, 71), (3, 1, 4, 5))
    target, weight = draw.normal(*shape), 1e4 * draw.uniform(-0.5, 1, *shape).relu()
    errors = draw.each(1e4, 1e-6, 1) * draw.normal(*shape)
    if draw.index == 2:  # a tiny weight still counts
        weight[0], errors[0] = 1e-10, 1e7
    factors = per_item(draw.uniform(-9, 9, shape[0]).exp(), target)
    return {
        "prediction": target + errors,
        "target": target,
        "weight": weight,
        "factor": draw.each(factors, 2.0**-12, 1),
    }


@Cases("masked_mse", gradients=["prediction"], count=2)
def faint_weights_or_no_factor(draw):
    weight = draw.uniform(0.5, 1, 3, 4)
    return {
        "prediction": draw.normal(3, 4),
        "target": draw.normal(3, 4),
        "weight": 2e-4 * weight / weight.sum(),
        "factor": draw.each(0, 1),
    }


@Cases("masked_mse", tolerance=0.1, count=1)  # wide enough for a guard of 1e-8, but not of 1e-6
def very_faint_weights(draw):
    maps = {"prediction": draw.normal(3, 4), "target": draw.normal(3, 4)}
    return maps | {"weight": torch.full_like(maps["target"], 2e-8)}


@Cases("min_snr_factor")
def ratios_and_caps(draw):
    shape = draw.each((9, 1, 1, 1), (20,), (4, 5), (12,), (draw.batch_size,))
    return {
        "snr": draw.uniform(-5, 6, *shape).exp(),
        "gamma": draw.each(5, draw.number(0.5, 3), 1.0, draw.number(6, 20)),
        "prediction_type": draw.each("v", "epsilon", "x0"),
    }


@precisely("min_snr_factor", count=9)
def extreme_ratios(draw):
    size, gamma = [(1e-14, 5), (1e12, 0.25), (1000, 1500.5)][draw.index // 3]
    return {
        "snr": size * draw.uniform(0.5, 2, 1100),
        "gamma": gamma,
        "prediction_type": draw.each("v", "epsilon", "x0"),
    }


# Section 4.10


@Cases("bag_of_words", gradients=["vectors"])
def padded_prompts(draw):
    B, M = draw.batch_size, draw.side(1, 7)
    present = draw.mask(B, M)
    present[0] &= draw.each(True, True, False)
    return {"vectors": draw.normal(B, M, draw.side()), "present": present}


def pixels_and_words(draw, heads=1, H=1, W=3, padded=False, size=1):
    B, M, d = draw.batch_size, draw.side(2, 6), draw.side(2, 5)
    present = draw.mask(B, M, share=0.5 if padded else 1)
    present[torch.arange(B), draw.whole(0, M - 1, B)] = True
    queries, keys = size * draw.normal(B, H * W, heads * d), draw.normal(B, M, heads * d)
    return {"queries": queries, "keys": keys, "present": present, "heads": heads, "H": H}


@Cases("attention_maps", part="weights")
def one_head_of_words(draw):
    return pixels_and_words(draw, W=draw.side())


@Cases("attention_maps", part="weights", dtypes=DOUBLE, count=2)
def strong_matches_with_words(draw):
    return pixels_and_words(draw, size=3000)


@Cases("attention_maps", part="heads")
def several_heads_of_words(draw):
    return pixels_and_words(draw, heads=draw.side(2, 4))


@Cases("attention_maps", part="padding", dtypes=DOUBLE)
def padding_among_words(draw):
    return pixels_and_words(draw, padded=True, size=draw.each(1, 1, 3000))


@Cases("attention_maps", part="layout")
def oblong_maps_of_words(draw):
    return pixels_and_words(draw, H=draw.side(2, 4), W=draw.side(2, 5))
