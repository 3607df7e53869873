# %% [markdown]
"""
# Preconditioning

A network learns best when the numbers that go in, and those that it must put out, are of size 1.
A denoiser gets nothing of the kind: its input may be clean data, or noise a hundred times as large.
*Preconditioning* mends that with a few scale factors around the network. We derive them, measure
that they work, and wrap a network in them.

Notes: Section 3.11. Run the cells in order, or

```sh
python lecture_3/preconditioning.py
```
"""

# %% 01. Setup
import math
from typing import Any

import torch
from torch import Tensor, nn

from cis6270.console import whole_number
from cis6270.data import toy_points
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item, same_shape
from lecture_3.exact_denoiser import Model, exact_model, gaussian, rms
from lecture_3.helpers import preconditioning_figures as figures
from lecture_3.helpers.arguments import check_model_inputs
from lecture_3.helpers.pairing import made_for, require_same_settings, verdict
from lecture_3.helpers.times import network_inputs, times_for
from lecture_3.noise_schedulers import (
    EDMNoiseScheduler,
    LinearGaussianNoiseScheduler,
    VPNoiseScheduler,
)

if __name__ == "__main__":
    steps = Count(20, "noise levels at which variances are measured", most=1000)
    samples = Count(20_000, "draws at each level", least=2)
    parser = lecture_parser("preconditioning", "Unit variance in and out", steps, samples)
    run = Run(parser, flags="")

    spiral = toy_points("spiral", run.args.samples, run.args.seed)  # [B, 2]
    data = 0.5 * spiral / rms(spiral)  # [B, 2] scaled to the size that photographs have
    run.introduce()
    run.report({"size of the data, a synthetic spiral": rms(data)})
    run.remark(
        "Size here means root mean square (rms): for data centred on 0, its standard deviation.",
        'Later, put "moons" in place of "spiral". Does the shape of the data matter?',
    )

# %% [markdown]
# ## The trouble
#
# A *scheduler* (Section 3.10) gives each time $t$ a level $x = a\,x_0 + \sigma\epsilon$, and a
# weight $w$ in the loss. Its two curves $a(t)$ and $\sigma(t)$ are its *path*. We work on that of
# Karras et al.'s *Elucidating the Design Space of Diffusion-Based Generative Models* (EDM). There
# $a = 1$, and the time is the noise level itself: $\sigma = t$, from 0.002 to 80.
#
# Let $s$ be the size of the data. The data and the noise are independent, so their squared sizes
# add, and $x$ has the size
#
# $$\sqrt{\sigma^2 + s^2} .$$

# %% 02. The size of the input
if __name__ == "__main__":
    run.section("What a bare network would be given")
    for sigma in torch.tensor([0.002, 1.0, 80.0]):
        x = data + sigma * torch.randn_like(data)  # [B, 2]
        run.report({f"size of x at sigma = {sigma:g}": rms(x)})
    run.remark(
        "One network would have to serve inputs whose sizes differ 160 times over.",
        "Add sigma = 0.5, and work out its size from the formula before you run the cell.",
    )

# %% [markdown]
# ## Four factors
#
# So we do not ask the network $F$ to be the denoiser $\hat x_0$. We scale its input and its output,
# and let some of $x$ skip past it:
#
# $$\hat x_0(x, \sigma) = c_\text{skip}\,x + c_\text{out}\,F(c_\text{in}\,x,\ c_\text{noise}).$$
#
# - $c_\text{in}$ divides $x$ by its size.
# - $c_\text{skip}\,x$ is the best guess of $x_0$ that a mere multiple of $x$ can be. At low noise
#   it is nearly all of $x$, and at high noise nearly none.
# - $c_\text{out}$ is the size of what that guess leaves over, $x_0 - c_\text{skip}\,x$. The network
#   has only this remainder to predict, scaled to size 1.
# - $c_\text{noise}$ tells the network the level, squeezed into the range from $-1.6$ to $1.1$.
#
# $$c_\text{skip} = \frac{s^2}{\sigma^2 + s^2}, \quad
# c_\text{out} = \frac{\sigma s}{\sqrt{\sigma^2 + s^2}}, \quad
# c_\text{in} = \frac{1}{\sqrt{\sigma^2 + s^2}}, \quad c_\text{noise} = \frac{\ln\sigma}{4}.$$
#
# The loss of Section 3.5 is $w\,(\hat x_0 - x_0)^2$. An error in $F$ is $c_\text{out}$ times as
# large in $\hat x_0$, and is then squared. EDM's weight undoes that:
# $w = 1/\sigma^2 + 1/s^2 = 1 / c_\text{out}^2$, so $F$'s errors count alike at all levels.


# %% 03. The factors
def edm_coefficients(sigma: Tensor, sigma_data: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(c_skip, c_out, c_in, c_noise) as above, with s = `sigma_data`, each shaped like sigma."""
    # BEGIN SOLUTION
    variance = sigma**2 + sigma_data**2  # of x
    size = variance.sqrt()  # of x
    c_skip = sigma_data**2 / variance  # the data's share of the variance
    c_out = sigma * sigma_data / size
    c_in = 1 / size
    c_noise = sigma.log() / 4
    return c_skip, c_out, c_in, c_noise
    # END SOLUTION


if __name__ == "__main__":
    run.section("The factors at sigma = 1, for data of size 0.5")
    sigma = torch.tensor(1.0)
    c_skip, c_out, c_in, _ = edm_coefficients(sigma, 0.5)
    weight = EDMNoiseScheduler().loss_weight(sigma)
    run.report({"c_skip": c_skip, "c_out": c_out, "c_in": c_in, "loss weight": weight})
    run.check("loss weight times c_out^2", weight * c_out**2, 1.0, tolerance=1e-6)
    run.remark(
        "The data is a fifth of the variance of x here, so a fifth of x skips the network.",
        "Set sigma to 0.002, and then to 80. When does the answer hardly depend on the network?",
    )

# %% [markdown]
# ## Size 1, measured
#
# For $\hat x_0$ to equal $x_0$, the network must turn its input into its *target*:
#
# $$\text{input} = c_\text{in}\,x, \qquad
# \text{target} = \frac{x_0 - c_\text{skip}\,x}{c_\text{out}}.$$
#
# Both should have size 1 at every level. We used nothing of the data but its size $s$, so that must
# hold for our spiral, which is far from Gaussian.


# %% 04. Measuring the sizes
def measure_sizes(x0: Tensor, sigmas: Tensor) -> dict[str, Tensor]:
    """At each level, the size of what a network sees and of what it must predict: [levels] each."""
    raw, inputs, targets = [], [], []
    for sigma in sigmas:
        x = x0 + sigma * torch.randn_like(x0)  # [B, 2]
        c_skip, c_out, c_in, _ = edm_coefficients(sigma, 0.5)
        target = (x0 - c_skip * x) / c_out  # [B, 2]
        raw.append(rms(x))
        inputs.append(rms(c_in * x))
        targets.append(rms(target))
    return {
        "raw input x": torch.stack(raw),
        "scaled input": torch.stack(inputs),
        "scaled target": torch.stack(targets),
    }


if __name__ == "__main__":
    run.section("Unit variance, on a synthetic spiral")
    sigmas = EDMNoiseScheduler().timesteps(run.args.steps)[:-1]  # [levels] 80 down to 0.002
    sizes = measure_sizes(data, sigmas)
    # A size measured on B points of the plane errs by about 0.5 / sqrt(B). We allow six times that.
    allowed = 3 / math.sqrt(len(data))
    for name in ("scaled input", "scaled target"):
        worst = (sizes[name] - 1).abs().argmax()  # the level at which it is furthest from 1
        run.check(f"size of the {name}, worst level", sizes[name][worst], 1.0, tolerance=allowed)
    run.show("sizes", figures.sizes(sigmas, sizes))
    run.remark(
        "The raw input grows with the noise. The two scaled curves lie flat, one on the other.",
        "Measure 4 * data, with s still 0.5. Which curve goes wrong at which end?",
    )

# %% [markdown]
# ## A denoiser around a network
#
# A *preconditioner* holds the network $F$, and is itself the denoiser that we train and sample:
#
# $$\hat x_0(x, t) = c_\text{skip}\,x + c_\text{out}\,F(c_\text{in}\,x,\ c_\text{noise}).$$
#
# It takes the time $t$, as every model does; on the EDM path that is $\sigma$. The formula is the
# same on any path, and a subclass supplies the factors. A `condition`, such as a class label, is
# for Lecture 4.


# %% 05. The wrapper
class Preconditioner(nn.Module):
    """Turns a network F(x, c_noise, condition) into a predictor of x0."""

    path: LinearGaussianNoiseScheduler  # the one path for which the factors are right
    shared: tuple[str, ...]  # the settings in which a scheduler must agree with `path`

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, t: Tensor, condition: Any = None, **model_kwargs: Any) -> Tensor:
        """The estimate of x0, for x [B, ...] and t [B]. Other arguments go to the network."""
        check_model_inputs(x, t, condition)
        precise_t = times_for(t, x)  # [B] the same times, as floats at least as precise as x
        c_skip, c_out, c_in, c_noise = self.coefficients(precise_t)  # [B] each
        # per_item reshapes a factor from [B] to [B, 1, ..., 1], to multiply each item by its own.
        scaled = per_item(c_in, x) * x  # [B, ...] of size 1
        scaled, c_noise = network_inputs(scaled, c_noise, x, t)  # only their dtypes change
        output = self.model(scaled, c_noise, condition=condition, **model_kwargs)  # [B, ...] F
        skipped = per_item(c_skip, x) * x  # [B, ...] the guess that needs no network
        correction = per_item(c_out, x) * same_shape(output, x)  # [B, ...] refuses another shape
        return skipped + correction

    def coefficients(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(c_skip, c_out, c_in, c_noise), each shaped like t."""
        raise NotImplementedError

    def require_pairing(self, scheduler: Any, prediction_type: str) -> None:
        """Refuse a scheduler that the factors do not fit. Cell 07 shows it at work.

        `prediction_type` is what the caller takes our answer for, such as "epsilon", the noise.
        """
        name = type(self).__name__
        # The settings named in `shared`, such as the size of the data, must be equal.
        require_same_settings(name, self.path, scheduler, self.shared)
        # So must the curves a(t) and sigma(t). And the caller must expect "x0", the clean data.
        require_own_path = made_for(name, self.path, "x0")  # a function that checks both
        require_own_path(scheduler, prediction_type)


class EDMPreconditioner(Preconditioner):
    """The factors of cell 03, for data of size `sigma_data`."""

    shared: tuple[str, ...] = ("sigma_data",)

    def __init__(self, model: Model, sigma_data: float = 0.5) -> None:
        super().__init__(model)
        self.sigma_data = sigma_data
        self.path = EDMNoiseScheduler(sigma_data=sigma_data)

    def coefficients(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return edm_coefficients(t, self.sigma_data)  # on this path, sigma is t


def silent_network(x: Tensor, c_noise: Tensor, condition: Any = None) -> Tensor:
    """A network that has learnt nothing, and always answers 0."""
    return torch.zeros_like(x)


if __name__ == "__main__":
    run.section("Denoising x = 2 at sigma = 1")
    x = torch.tensor([[2.0]])
    t = torch.tensor([1.0])
    untrained = EDMPreconditioner(silent_network)
    perfect = exact_model(gaussian(std=0.5), EDMNoiseScheduler())
    run.report({"D, around a silent network": untrained(x, t).item()})
    run.report({"the perfect denoiser of N(0, 1/4)": perfect(x, t).item()})
    run.remark(
        "F = 0 is already perfect for Gaussian data. F learns only how the data differs.",
        "Give the Gaussian std=2. What sigma_data makes the two agree again?",
    )

# %% [markdown]
# ## The same wrapper on the VP path
#
# On the variance-preserving (VP) path, $t$ runs from 0 to 1, and two settings say how fast the
# signal falls (`beta_min` and `beta_d` in code):
#
# $$a^2 = e^{-(\beta_{\min} t + \beta_d\,t^2 / 2)}, \qquad \sigma^2 = 1 - a^2 .$$
#
# So $x$ already has size 1 if the data has. The noise always has size 1, so the network predicts
# that. Solving $x = a x_0 + \sigma\epsilon$ for $x_0$ gives
#
# $$\hat x_0(x, t) = \frac{x - \sigma F(x,\ (K - 1)\,t)}{a},$$
#
# which is our formula with $c_\text{skip} = 1/a$ and $c_\text{out} = -\sigma/a$. The network is
# told the time as a step from 0 to $K - 1$, as if trained on $K = 1000$ steps (`M` in code).


# %% 06. The VP preconditioner
class VPPreconditioner(Preconditioner):
    """For a network that predicts the noise. VP's weight, a^2 / sigma^2, is 1 / c_out^2 again."""

    shared = ("beta_d", "beta_min")

    def __init__(self, model: Model, beta_d: float = 19.9, beta_min: float = 0.1, M: int = 1000):
        super().__init__(model)
        self.M = whole_number("M", M, least=2)  # or c_noise would not tell the time
        self.path = VPNoiseScheduler(beta_min=beta_min, beta_d=beta_d)

    def coefficients(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        a = self.path.alpha(t)
        sigma = self.path.sigma(t)
        c_skip = 1 / a
        c_out = -sigma / a
        c_in = torch.ones_like(t)  # x needs no scaling
        c_noise = (self.M - 1) * t
        return c_skip, c_out, c_in, c_noise


if __name__ == "__main__":
    run.section("The VP factors")
    t = torch.tensor([0.001, 0.2068206, 1.0])  # [3] the second has a = 0.8 and sigma = 0.6
    c_skip, c_out, _, _ = VPPreconditioner(silent_network).coefficients(t)  # [3] each
    run.report({"VP: t": t, "VP: c_skip": c_skip, "VP: c_out": c_out})
    run.remark(
        "At t = 1 an error of the network is magnified 152 times. EDM's c_out never passes s.",
        "Print edm_coefficients(torch.tensor(152.0), 0.5), the same ratio of noise to signal.",
    )

# %% [markdown]
# ## Factors and scheduler must match
#
# The factors are right for one path and one size of data. With another scheduler nothing would
# crash: the model would just be quietly worse. So the losses and samplers ask a model first, by
# its method `require_pairing`, and a preconditioner refuses a scheduler that it was not made for.

# %% 07. Pairs
if __name__ == "__main__":
    run.section("A preconditioner with a scheduler")
    for_vp = VPPreconditioner(silent_network)
    # verdict calls require_pairing(scheduler, "x0"), and puts the outcome in words.
    run.report({"VP with VP": verdict(for_vp, VPNoiseScheduler())})
    run.report({"VP with EDM": verdict(for_vp, EDMNoiseScheduler())})
    run.remark(
        "The mistake is caught, and named, before any training is spent on it.",
        "Pair EDMPreconditioner(silent_network) with EDMNoiseScheduler(sigma_data=1).",
    )
    run.finish()
