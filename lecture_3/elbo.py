# %% [markdown]
"""
# The evidence lower bound

We trained a denoiser by squared error. Does that make the data *probable* under the model? A
diffusion model's likelihood is an integral over every path from noise to data, which nobody can
compute. But it has a bound that we can compute, and that bound is the denoising loss.

We meet the bound first in a variational autoencoder (VAE) so small that its likelihood is known.
Then we compute it for a diffusion model, in two ways, and watch it close on the least possible
value. Logarithms are natural, so the unit is the *nat*.

Notes: Section 3.9. Run the cells in order, or

```sh
python lecture_3/elbo.py
```
"""

# %% 01. Setup
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from cis6270.runner import Count, Run, lecture_parser
from lecture_3.exact_denoiser import gaussian, posterior_mean
from lecture_3.forward_diffusion import linear_betas, noise_tables
from lecture_3.helpers import elbo_figures as figures
from lecture_3.sampling import Level, ddpm_posterior

if __name__ == "__main__":
    steps = Count(1000, "training steps of the VAE's encoder", most=100_000)
    samples = Count(10_000, "draws for each Monte Carlo average", least=16)
    run = Run(lecture_parser("elbo", "The evidence lower bound", steps, samples), flags="")
    run.introduce()
    run.remark(
        "A Monte Carlo average is a mean of random draws. We hold each against an exact value.",
        'Write flags="--samples 100" here. How much further off are the averages below?',
    )

# %% [markdown]
# ## Likelihood, entropy and KL divergence
#
# A model $p$ costs the average of $-\log p(x)$ over data drawn from $q$: lower is better.
# The true density itself costs the *entropy* $H(q) = E_q[-\log q]$. Any other pays an excess,
# the *Kullback-Leibler (KL) divergence*, which is never negative:
#
# $$\text{KL}(q \,\Vert\, p) = E_q[\log q - \log p] .$$
#
# For Gaussians on the line both have formulas. A Gaussian of variance $v$ has the entropy
# $\frac12 \log(2\pi e v)$, and
#
# $$\text{KL}\big(N(m_q, v_q) \,\Vert\, N(m_p, v_p)\big) = \frac{(m_q - m_p)^2}{2 v_p} +
# \frac12 \Big(\frac{v_q}{v_p} - 1 - \log\frac{v_q}{v_p}\Big) .$$

# %% 02. Three measures of a Gaussian
Number = Tensor | float


def log(value: Number) -> Tensor:
    """The logarithm of a number or a tensor, in float64: we will subtract large, close sums."""
    return torch.as_tensor(value, dtype=torch.float64).log()


def log_normal(x: Tensor, mean: Number, variance: Number) -> Tensor:
    """The log-density of N(mean, variance) at each element of x."""
    return -((x - mean) ** 2) / (2 * variance) - log(2 * math.pi * variance) / 2


def entropy(variance: Number) -> Tensor:
    """The entropy of a Gaussian on the line."""
    return log(2 * math.pi * math.e * variance) / 2


def gaussian_kl(mean_q: Number, variance_q: Number, mean_p: Number, variance_p: Number) -> Tensor:
    """KL(q || p) of two Gaussians on the line, element by element."""
    for_the_mean = (mean_q - mean_p) ** 2 / (2 * variance_p)
    ratio = variance_q / variance_p
    for_the_variance = (ratio - 1 - log(ratio)) / 2  # 0 if the two variances agree
    return for_the_mean + for_the_variance


def allowance(draws: Tensor) -> float:
    """How far chance can move the mean of the `draws` [B]: six standard errors."""
    return 6 * draws.std().item() / math.sqrt(len(draws))


if __name__ == "__main__":
    run.section("Data N(0, 1/4), under its own density and under N(0, 1)")
    B = run.args.samples
    points = gaussian(mean=0.0, std=0.5).sample(B)  # [B, 1] from the data N(0, 1/4)
    x_0 = points[:, 0]  # [B]
    own = -log_normal(x_0, 0.0, 0.25)  # [B]
    excess = -log_normal(x_0, 0.0, 1.0) - own  # [B]
    run.check("entropy", own.mean(), entropy(0.25), allowance(own))
    run.check("KL(data || model)", excess.mean(), gaussian_kl(0, 0.25, 0, 1), allowance(excess))
    run.report({"KL(model || data)": gaussian_kl(0, 1, 0, 0.25)})
    run.remark(
        "The wrong model pays 0.32 nats more than the entropy. Swapped, the KL is another number.",
        "Print gaussian_kl(0, 0.25, 0, 0.01). Which costs more: too wide a model, or too narrow?",
    )

# %% [markdown]
# ## A VAE whose likelihood we know
#
# The model draws a hidden *latent* $\zeta$ from the *prior* $N(0, I)$, and the *decoder* makes
# data of it, $x_0 = A\zeta + \frac12 z$, with standard noise $z$. All is linear, so the data is
# Gaussian, and so is the *posterior*, the law of $\zeta$ once $x_0$ is seen:
#
# $$p_\theta(x_0) = N\big(0,\ AA^\top + \tfrac14 I\big), \qquad
# p_\theta(\zeta \mid x_0) = N\big(4\Lambda^{-1}A^\top x_0,\ \Lambda^{-1}\big), \qquad
# \Lambda = I + 4A^\top A .$$

# %% 03. The linear VAE
A = torch.tensor([[1.0, 1.0], [0.0, 1.0], [1.0, 0.0]], dtype=torch.float64)  # [3, 2]
NOISE = 0.25  # the variance of the decoder's noise
PRECISION = torch.eye(2) + A.T @ A / NOISE  # [2, 2] Lambda, the posterior's inverse covariance
POINT = torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64)  # [3] the x0 of the notes


def vae_data(count: int) -> Tensor:
    """Points that the model itself makes: [count, 3]."""
    zeta = torch.randn(count, 2, dtype=torch.float64)  # [B, 2]
    z = torch.randn(count, 3, dtype=torch.float64)  # [B, 3]
    return zeta @ A.T + math.sqrt(NOISE) * z


def log_evidence(x_0: Tensor) -> Tensor:
    """The exact log p(x0) of one point [3]."""
    covariance = A @ A.T + NOISE * torch.eye(3)  # [3, 3]
    return MultivariateNormal(torch.zeros_like(x_0), covariance).log_prob(x_0)


def latent_mean(x_0: Tensor) -> Tensor:
    """The posterior's mean [2], for one point [3]."""
    return PRECISION.inverse() @ A.T @ x_0 / NOISE


if __name__ == "__main__":
    run.section("The point x0 = (1, 0, 1)")
    run.report({"log p(x0)": log_evidence(POINT)}, places=5)
    run.report({"the posterior's mean": latent_mean(POINT)})
    covariance = PRECISION.inverse()  # [2, 2]
    deviations = covariance.diag().sqrt()  # [2]
    correlation = covariance[0, 1] / (deviations[0] * deviations[1])
    run.report({"the posterior's correlation": correlation})
    run.remark(
        "The latents are correlated: x0's first entry is their sum, so more of one means less of "
        "the other.",
        "Print log_evidence(POINT * torch.tensor([-1, 1, 1])). Why is that point so unlikely?",
    )

# %% [markdown]
# ## The bound and its gap
#
# With a network as the decoder we would know neither of those laws. So we guess the posterior by
# an *encoder* $q(\zeta \mid x_0)$, and compute the *evidence lower bound* (ELBO):
#
# $$\text{ELBO} = E_q[\log p_\theta(x_0 \mid \zeta)] - \text{KL}(q \,\Vert\, \text{prior})
# = \log p_\theta(x_0) - \text{KL}(q \,\Vert\, \text{posterior}) .$$
#
# The first form can be computed. The second shows that it is a bound, and what its *gap* is.
#
# Our encoder is *diagonal*: its two latents are independent, with means $m_i$ and variances $v_i$.
# The ELBO's first term, the *reconstruction*, is then an average that we can work out. The
# decoder's log-density is a constant less each entry's squared error over twice the noise's
# variance. A mean square is a squared mean plus a variance, and independent variances add:
#
# $$E_q\big(x_{0j} - (A\zeta)_j\big)^2 = \big(x_{0j} - (Am)_j\big)^2 + \sum_i A_{ji}^2\,v_i .$$
#
# The best diagonal encoder has the posterior's mean, and $v_i = 1 / \Lambda_{ii}$. It cannot show a
# correlation, which leaves the gap $\frac12 \log(\Lambda_{11} \Lambda_{22} / \det\Lambda)$.


# %% 04. The ELBO
def elbo_terms(x_0: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The ELBO's two terms at one point [3], for the encoder's `mean` and `variance`, [2] each."""
    at_the_mean = log_normal(x_0, A @ mean, NOISE)  # [3] if zeta were always its mean
    spread = A**2 @ variance  # [3] the sum over i above; A**2 squares each entry of A
    reconstruction = (at_the_mean - spread / (2 * NOISE)).sum()
    to_prior = gaussian_kl(mean, variance, 0.0, 1.0).sum()
    return reconstruction, to_prior


def elbo(x_0: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The ELBO at one point, in closed form."""
    reconstruction, to_prior = elbo_terms(x_0, mean, variance)
    return reconstruction - to_prior


def best_encoder(x_0: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance, [2] each, of the best diagonal encoder."""
    return latent_mean(x_0), 1 / PRECISION.diag()


def least_gap() -> Tensor:
    """The gap that even the best diagonal encoder leaves. It is the same at every x0."""
    return log(PRECISION.diag().prod() / PRECISION.det()) / 2


if __name__ == "__main__":
    run.section("Two encoders for that point")
    prior_mean = torch.zeros(2, dtype=torch.float64)
    prior_variance = torch.ones(2, dtype=torch.float64)
    ignorant = elbo(POINT, prior_mean, prior_variance)  # this encoder just repeats the prior
    best = elbo(POINT, *best_encoder(POINT))
    run.report({"ELBO, encoder that ignores x0": ignorant}, places=5)
    run.report({"ELBO, best diagonal encoder": best}, places=5)
    run.check("its gap", log_evidence(POINT) - best, least_gap(), tolerance=1e-9, places=6)
    run.remark(
        "Both stay below log p(x0), and the better guess of the posterior comes much closer.",
        "Make A's first row (0, 0), so that no entry of x0 mixes the latents. What is the gap?",
    )

# %% [markdown]
# ## Fitting the encoder
#
# A real VAE must learn its encoder, by gradient ascent on the ELBO. But how does a gradient pass
# through a random draw? Write the draw as a formula, with the chance in a separate input $z$:
#
# $$\zeta = m + \sqrt v\ z, \qquad z \sim N(0, I).$$
#
# This is the *reparameterisation trick*. Here $m$ is a learned matrix times $x_0$, and $v$ is
# learned too. Training never sees the posterior. We hold the decoder fixed, to keep the answer key.


# %% 05. Training by the ELBO
def sampled_elbo(x_0: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The ELBO of each point of x0 [B, 3], estimated from one draw of its latent: [B]."""
    z = torch.randn_like(mean)  # [B, 2]
    zeta = mean + variance.sqrt() * z  # [B, 2] gradients reach the mean and the variance
    reconstruction = log_normal(x_0, zeta @ A.T, NOISE).sum(dim=1)  # [B]
    to_prior = gaussian_kl(mean, variance, 0.0, 1.0).sum(dim=1)  # [B]
    return reconstruction - to_prior


def fit_encoder(steps: int) -> tuple[Tensor, Tensor, list[float]]:
    """The encoder's matrix [2, 3] and variance [2], and its ELBO at POINT before each step."""
    matrix = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    # We learn the variance's logarithm, so that no step can make the variance negative.
    log_variance = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([matrix, log_variance])
    history = []
    for step in range(steps):
        history.append(elbo(POINT, matrix @ POINT, log_variance.exp()).item())  # only to draw it
        x_0 = vae_data(256)  # [256, 3]
        loss = -sampled_elbo(x_0, x_0 @ matrix.T, log_variance.exp()).mean()
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / steps)  # falling, to still the jitter
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return matrix.detach(), log_variance.detach().exp(), history


if __name__ == "__main__":
    run.section("The fitted encoder, at x0 = (1, 0, 1)")
    matrix, variance, history = fit_encoder(run.args.steps)
    mean = matrix @ POINT  # [2]
    best_mean, best_variance = best_encoder(POINT)
    run.report({"mean, fitted": mean, "mean, best": best_mean})
    run.report({"variance, fitted": variance, "variance, best": best_variance})
    gap = log_evidence(POINT) - elbo(POINT, mean, variance)
    # No diagonal encoder can beat the least gap. The last steps' jitter adds under 0.002 to it.
    run.require("fitted gap", gap.item(), least=least_gap().item(), most=least_gap().item() + 0.002)
    posterior = (best_mean, PRECISION.inverse())  # a mean [2] and a covariance [2, 2]
    fitted = (mean, variance.diag())
    evidence = log_evidence(POINT)
    best_elbo = evidence - least_gap()
    run.show("encoder", figures.encoder(posterior, fitted, history, evidence, best_elbo))
    run.remark(
        "The ELBO stops 0.11 short of log p(x0). The encoder's shape is at fault, not training.",
        "Print PRECISION.inverse().diag(). Is the encoder wider or narrower than the posterior?",
    )

# %% [markdown]
# ## A diffusion model is a VAE
#
# Its latent is the whole chain $x_1, \dots, x_K$. Its encoder is the forward process, which has
# nothing to learn, and its decoder is the DDPM sampler. Section 3.9 splits minus the ELBO, which
# we call the *bound*, into a term for the prior, one for the last decoding, and a KL for each step.
#
# A step goes from $x$ at the level `now` to $x_n$ at the next, less noisy level `to`. A `Level`
# holds the sizes $a$ and $\sigma$ in $x = a x_0 + \sigma \epsilon$. If we knew $x_0$, the step's
# law would be a Gaussian, whose three numbers Section 3.7's `ddpm_posterior` gives:
#
#     q(x_n | x, x0) = N(of_x0 * x0 + of_x * x, step_variance)
#
# The model's step is the same, with the denoiser's guess $\hat x_0$ in place of $x_0$. So the KL
# compares two Gaussians of one variance, and is a squared error:
#
# $$\text{KL}\big(q(x_n \mid x, x_0) \,\Vert\, p_\theta(x_n \mid x)\big)
# = \tfrac12 (\text{SNR}_n - \text{SNR})\ \lVert \hat x_0 - x_0 \rVert^2 .$$
#
# SNR is the signal-to-noise ratio $a^2 / \sigma^2$ at `now`, and $\text{SNR}_n$ is that at `to`.
# The weight of the error in the noise is this one divided by the SNR.


# %% 06. The weight of one step
def snr(level: Level) -> float:
    """The signal-to-noise ratio."""
    return (level.a / level.sigma) ** 2


def bound_weight(now: Level, to: Level) -> float:
    """The weight that the bound gives to the squared error in x0, for the step `now` to `to`."""
    return (snr(to) - snr(now)) / 2


def noise_weight(k: int) -> float:
    """The weight that it gives to the squared error in the noise, at step k >= 2 of Section 3.2."""
    betas = linear_betas(1000)  # [K] the variance of the noise that each step adds
    tables = noise_tables(betas)  # [5, K + 1] column k is level k, and column 0 is clean data
    _, _, _, a, sigma = tables.tolist()  # we need only the last two rows
    now = Level(a[k], sigma[k])
    to = Level(a[k - 1], sigma[k - 1])
    return bound_weight(now, to) / snr(now)


if __name__ == "__main__":
    run.section("One step, from (a, sigma) = (0.6, 0.8) to (0.8, 0.6)")
    now = Level(0.6, 0.8)
    to = Level(0.8, 0.6)
    of_x0, of_x, step_variance = ddpm_posterior(now, to)  # two weights, and a variance
    true_mean = of_x0 * 1.5 + of_x * 1.0  # x is 1, and its x0 was 1.5
    model_mean = of_x0 * 0.5 + of_x * 1.0  # but the model guesses 0.5
    kl = gaussian_kl(true_mean, step_variance, model_mean, step_variance)
    weighted_error = bound_weight(now, to) * (0.5 - 1.5) ** 2
    run.check("its KL, against the weighted error", kl, weighted_error, tolerance=1e-9)
    run.report({"noise weight at k = 2, 207, 1000": [noise_weight(k) for k in (2, 207, 1000)]})
    run.remark(
        "The KL is a denoising loss. The bound cares most about the steps with the least noise.",
        "Change x from 1.0 to 5.0 in both means. Why does the KL stay the same?",
    )

# %% [markdown]
# ## The bound in closed form
#
# Take data $N(0, s^2)$, and give the model the exact denoiser. Its mean squared error at a level
# is the floor of Section 3.5, which here is $1 / (1/s^2 + \text{SNR})$. Give it the exact prior
# and the exact last decoder too. Averaged over the data, the bound is then
#
# $$\underbrace{\tfrac12 \log(1 + s^2\,\text{SNR}_K)}_\text{prior} +
# \sum_{k=2}^K \tfrac12 (\text{SNR}_{k-1} - \text{SNR}_k)\ \text{floor}_k +
# \underbrace{\tfrac12 \log(2\pi e\ \text{floor}_1)}_\text{decoder} .$$
#
# No model can get below the data's entropy. How near does this one come?

# %% 07. Term by term
S = 0.5  # s, the data's standard deviation


def geometric_path(steps: int) -> list[Level]:
    """steps + 1 levels with a = 1, whose sigma falls from 80 to 0.002 by equal factors."""
    sigmas = torch.logspace(math.log10(80), math.log10(0.002), steps + 1, dtype=torch.float64)
    return [Level(1.0, sigma) for sigma in sigmas.tolist()]


def floor(level: Level) -> float:
    """The exact denoiser's mean squared error, which is the variance of x0 given x."""
    return 1 / (1 / S**2 + snr(level))


def step_terms(path: Sequence[Level]) -> list[float]:
    """The average KL of each step of a `path`, which runs from noisy to nearly clean."""
    return [bound_weight(now, to) * floor(now) for now, to in pairwise(path)]


def bound_terms(path: Sequence[Level]) -> tuple[float, float, float]:
    """What the prior, all the steps, and the decoder add to the bound, on average."""
    prior = math.log(1 + S**2 * snr(path[0])) / 2
    decoder = entropy(floor(path[-1])).item()
    return prior, sum(step_terms(path)), decoder


def exact_bound(path: Sequence[Level]) -> float:
    """Minus the ELBO, averaged over the data."""
    return sum(bound_terms(path))


if __name__ == "__main__":
    run.section("The bound for data N(0, 1/4)")
    run.report({"entropy of the data": entropy(S**2)}, places=6)
    for count in (10, 100, 1000):
        path = geometric_path(count)
        run.report({f"{count} steps: prior, steps, decoder": bound_terms(path)}, places=6)
        run.report({f"{count} steps: bound - entropy": exact_bound(path) - entropy(S**2)}, places=6)
    run.remark(
        "Even a perfect denoiser pays for long steps. The excess falls about as 1 / steps.",
        "Guess the excess at 10,000 steps, and then compute it.",
    )

# %% [markdown]
# ## The same bound by Monte Carlo
#
# That formula took a page of algebra. To test it, go back to the definition, which needs none:
#
# $$\text{bound} = E\big[\log q(x_1, \dots, x_K \mid x_0) - \log p_\theta(x_0, \dots, x_K)\big].$$
#
# Run the forward process on real data. At each step, add the log-density of the move that it made,
# and subtract the log-density with which the model would undo that move.
#
# A forward move takes $x_n$ to the noisier $x$. Shrinking by $a / a_n$ gives the signal its new
# size. It shrinks the old noise too, and fresh noise tops that variance up to $\sigma^2$:
#
# $$x = \frac{a}{a_n}\,x_n + \sqrt{\sigma^2 - \Big(\frac{a}{a_n}\,\sigma_n\Big)^2}\ z .$$


# %% 08. From the definition
def sampled_bound(x_0: Tensor, path: Sequence[Level]) -> Tensor:
    """log q - log p along one random chain from each point of x0 [B, 1]: [B]."""
    data = gaussian(mean=0.0, std=S)
    total = torch.zeros_like(x_0)  # [B, 1]
    # The model steps from x at `now` to x_n at `to`. We walk the other way, from clean to noisy.
    clean = Level(a=1.0, sigma=0.0)
    rising = [clean, *reversed(path)]
    x = x_0  # [B, 1]
    for to, now in pairwise(rising):
        x_n = x  # [B, 1] where we stand is the less noisy end of this step
        shrink = now.a / to.a
        added = now.sigma**2 - (shrink * to.sigma) ** 2  # the variance of this step's fresh noise
        x = shrink * x_n + math.sqrt(added) * torch.randn_like(x_n)  # [B, 1]
        total += log_normal(x, shrink * x_n, added)  # log q(x | x_n)

        x0_hat = posterior_mean(data, x, now.a, now.sigma)  # [B, 1] the exact denoiser
        if to.sigma == 0:
            total -= log_normal(x_0, x0_hat, floor(now))  # the decoder, log p(x0 | x_1)
        else:
            of_x0, of_x, step_variance = ddpm_posterior(now, to)
            model_mean = of_x0 * x0_hat + of_x * x  # [B, 1] with the guess in place of x0
            total -= log_normal(x_n, model_mean, step_variance)  # log p(x_n | x)

    noisiest = path[0]  # x has reached it, and is x_K
    prior_variance = (noisiest.a * S) ** 2 + noisiest.sigma**2
    total -= log_normal(x, 0.0, prior_variance)  # the prior, log p(x_K)
    return total[:, 0]


if __name__ == "__main__":
    run.section("Random chains, against the closed form")
    measured = {}
    for count in (10, 30, 100, 300, 1000):
        path = geometric_path(count)
        points = gaussian(mean=0.0, std=S).sample(run.args.samples)  # [B, 1]
        draws = sampled_bound(points, path)  # [B]
        measured[count] = draws.mean().item()
        run.check(f"bound, {count} steps", measured[count], exact_bound(path), allowance(draws))
    run.remark(
        "The definition and the weighted denoising loss agree, to within chance.",
        "Multiply x0_hat by 0.9. The checks miss: on which side, and why never on the other?",
    )

# %% [markdown]
# ## A bad model, or a loose bound?
#
# The bound can exceed the entropy for two reasons: the model's law is not the data's, or the ELBO
# has a gap. Here we can tell them apart. The exact denoiser multiplies $x$ by a number, so each
# DDPM step multiplies $x$ by a number and adds noise. The model's samples are thus Gaussian, and we
# can follow their variance down the path:
#
# $$v \leftarrow \text{factor}^2\ v + \text{the step's variance}.$$
#
# The last figure draws each step's cost, along the axis $\lambda = \frac12 \log\text{SNR}$.
# A step costs half the SNR that it gains, times the floor. The SNR is $e^{2\lambda}$, so half of
# a small gain is $\text{SNR}\ d\lambda$. In the limit, a unit of $\lambda$ thus costs the SNR
# times the floor.


# %% 09. The model's own likelihood
def model_variance(path: Sequence[Level]) -> float:
    """The variance of the model's samples. Their mean is 0."""
    variance = (path[0].a * S) ** 2 + path[0].sigma ** 2  # the prior's
    for now, to in pairwise(path):
        of_x0, of_x, step_variance = ddpm_posterior(now, to)
        factor = of_x0 * denoiser_slope(now) + of_x  # the step's mean is factor * x
        variance = factor**2 * variance + step_variance
    return denoiser_slope(path[-1]) ** 2 * variance + floor(path[-1])  # after the decoder


def denoiser_slope(level: Level) -> float:
    """The number by which the exact denoiser multiplies x."""
    return level.a * S**2 / ((level.a * S) ** 2 + level.sigma**2)


def model_kl(path: Sequence[Level]) -> float:
    """KL(data || model): how far the model's true cost lies above the entropy."""
    return gaussian_kl(0.0, S**2, 0.0, model_variance(path)).item()


if __name__ == "__main__":
    run.section("The part of the excess that is the model's fault")
    for count in (10, 100, 1000):
        path = geometric_path(count)
        row = [model_variance(path), model_kl(path)]
        run.report({f"{count} steps: variance, KL(data || model)": row}, places=6)

    paths = {count: geometric_path(count) for count in (10, 20, 30, 50, 100, 200, 300, 500, 1000)}
    least = entropy(S**2).item()
    bounds = {count: exact_bound(path) for count, path in paths.items()}
    costs = {count: least + model_kl(path) for count, path in paths.items()}
    run.show("bound", figures.closing(bounds, measured, costs, least))
    stairs = [(paths[count], step_terms(paths[count])) for count in (10, 30, 100)]
    limit = [(level, snr(level) * floor(level)) for level in paths[1000]]  # per unit of lambda
    run.show("steps", figures.steps(stairs, limit))
    run.remark(
        "Nearly all of the excess is the bound's gap: the model is far better than its bound says.",
        "The variances fall short of 0.25. What does a step lose by using a mean in place of x0?",
    )
    run.finish()
