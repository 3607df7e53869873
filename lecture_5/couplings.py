# %% [markdown]
"""
# Couplings: which noise goes with which data?

Flow matching joins each data point to a noise by a straight line. So far the two were strangers,
so the lines crossed, and the learned flow bent. Reflow mended that by training twice. Can we choose
good partners before we train at all?

A rule for choosing partners is a *coupling*. We find the cheapest one, *optimal transport*, and a
softer relative that is easy to compute. Between Gaussians all of them have formulas, which we check
our algorithms against. Then we train a flow on each.

Notes: Section 5.7. Run the cells in order, or

```sh
python lecture_5/couplings.py
```
"""

# %% 01. Setup
import math
from functools import partial

import torch
from torch import Tensor

from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from lecture_3.exact_denoiser import five_blobs, log_density, shares
from lecture_5.flow_matching import bend, from_store, independent_pairs, reflow, trace, train_flow
from lecture_5.helpers import coupling_figures as figures

if __name__ == "__main__":
    steps = Count(2000, "training steps of each flow")
    samples = Count(4000, "paths followed through each flow", most=100_000)
    run = Run(lecture_parser("couplings", "Couplings", steps, samples), flags="")
    run.introduce()
    run.remark(
        "Only the last cell trains: four small networks, on points in a plane.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## Same ends, different partners
#
# Let the data be $x_0 \sim N(0, s_0^2)$ with $s_0 = 1/2$, and the noise $x_1 \sim N(0, s_1^2)$ with
# $s_1 = 1$. (We write $x_1$ for $\epsilon$ here, as nothing needs it to be noise.) A **coupling**
# is a law of pairs $(x_0, x_1)$ in which each of the two still has its own law, its *marginal*.
#
# Among Gaussian couplings only the covariance $c$ is left to choose. The *cost* of a coupling is
# the mean squared length of its lines:
#
# $$E\,(x_0 - x_1)^2 = s_0^2 + s_1^2 - 2c .$$
#
# Independent pairs have $c = 0$. The most that $c$ can be is $s_0 s_1$, when $x_0$ is a multiple of
# $x_1$. That is the cheapest coupling, the **optimal transport**.

# %% 02. The cost of a coupling
S0 = 0.5  # the deviation of the data
S1 = 1.0  # and of the noise


def gaussian_pairs(c: float, n: int) -> tuple[Tensor, Tensor]:
    """n pairs with the covariance c: x0 [n] and x1 [n]."""
    x1 = S1 * torch.randn(n)  # [n]
    explained = c / S1**2 * x1  # [n] the part of x0 that follows x1
    rest = math.sqrt(S0**2 - (c / S1) ** 2)  # the deviation that x0 needs besides
    x0 = explained + rest * torch.randn(n)  # [n]
    return x0, x1


if __name__ == "__main__":
    run.section("Three couplings of N(0, 1/4) and N(0, 1)")
    for c in (0.0, 0.25, 0.5):
        x0, x1 = gaussian_pairs(c, 200_000)
        run.report({f"c = {c}: deviations of x0, x1": [x0.std(), x1.std()]})
        # A mean over 200,000 pairs errs by 0.004 or less. We allow five times that.
        run.check(f"c = {c}: cost", ((x0 - x1) ** 2).mean(), 1.25 - 2 * c, tolerance=0.02)
    run.remark(
        "The two ends look the same each time. Only the lines between them get shorter.",
        "Try c = -0.5, the dearest coupling. Where do all its lines meet?",
    )

# %% [markdown]
# ## Sinkhorn's algorithm
#
# Now take $N$ data points with the chances $p_i$, and $M$ noises with the chances $q_j$. A coupling
# is a table, the *plan* $\pi_{ij}$, whose rows sum to $p$ and whose columns sum to $q$. Joining $i$
# to $j$ costs $C_{ij} = \tfrac12 \|x_0^i - x_1^j\|^2$.
#
# The very cheapest plan is slow to find. So we also charge for straying from independence, by the
# Kullback-Leibler (KL) divergence, at a rate $\tau$ that we call the *temperature*:
#
# $$\text{minimise}\quad \sum_{ij} \pi_{ij}\,C_{ij} + \tau \sum_{ij} \pi_{ij}
# \log \frac{\pi_{ij}}{p_i\,q_j} .$$
#
# The notes show that the answer is the table $p_i\,q_j\,e^{-C_{ij}/\tau}$, with each row and each
# column multiplied by some number. **Sinkhorn's algorithm** finds those numbers in the plainest
# way. Start from that table. In each *round*, scale the rows so that their sums are right, and then
# the columns. Each spoils the other, but less every time.


# %% 03. Sinkhorn
def sinkhorn(cost: Tensor, p: Tensor, q: Tensor, temperature: float, rounds: int) -> Tensor:
    """The plan [..., N, M] after so many rounds, 1 or more, for the costs [..., N, M].

    p [N] and q [M] are positive, and each sums to 1. Any leading dimensions count separate
    problems. The temperature may be so low that exp(-cost / temperature) is 0 in a whole row.
    """
    # BEGIN SOLUTION
    log_p = p.log()[:, None]  # [N, 1] in logarithms, where nothing rounds to 0
    log_q = q.log()[None, :]  # [1, M]
    log_plan = log_p + log_q - cost / temperature  # [..., N, M]
    for _ in range(rounds):
        log_rows = log_plan.logsumexp(dim=-1, keepdim=True)  # [..., N, 1] each row's sum
        log_plan = log_plan - log_rows + log_p  # now the rows sum to p
        log_columns = log_plan.logsumexp(dim=-2, keepdim=True)  # [..., 1, M]
        log_plan = log_plan - log_columns + log_q  # and now the columns to q
    return log_plan.exp()
    # END SOLUTION


if __name__ == "__main__":
    run.section("Data at 0 and 1, noises at 0 and 3, all of chance 1/2")
    two_by_two = (torch.tensor([[0.0], [1.0]]) - torch.tensor([0.0, 3.0])) ** 2 / 2  # [2, 2]
    halves = torch.tensor([0.5, 0.5])
    for temperature in (100.0, 1.0, 0.1):
        plan = sinkhorn(two_by_two, halves, halves, temperature, rounds=1000)  # [2, 2]
        run.report({f"temperature {temperature:g}: 0-0, 0-3, 1-0, 1-3": plan.flatten()})
    run.remark(
        "Hot, the plan is independence. Cold, it joins 0 to 0 and 1 to 3, and no lines cross.",
        "Take 3 rounds only. At which temperature are the rows' sums still far from 1/2?",
    )

# %% [markdown]
# ## Sinkhorn, against a formula
#
# Between our two Gaussians the best plan is Gaussian too. Its KL divergence from independence is
# $-\tfrac12 \log\big(1 - c^2 / (s_0 s_1)^2\big)$. Add $\tau$ times that to half the cost, and set
# the slope in $c$ to zero. That leaves $c^2 + \tau c = s_0^2 s_1^2$, so
#
# $$c = \frac{\sqrt{\tau^2 + 4 s_0^2 s_1^2} - \tau}{2} .$$
#
# Sinkhorn knows nothing of this. We hand it the two laws as chances on a grid.

# %% 04. The entropic coupling of two Gaussians
Z = torch.linspace(-6, 6, 121, dtype=torch.float64)  # [121] values of a standard normal number
CHANCES = torch.softmax(-(Z**2) / 2, dim=0)  # [121] of each


def entropic_covariance(temperature: float) -> float:
    """The formula above."""
    return (math.sqrt(temperature**2 + 4 * (S0 * S1) ** 2) - temperature) / 2


def plan_on_grid(temperature: float) -> Tensor:
    """Sinkhorn's plan [121, 121] between the data S0 Z and the noises S1 Z."""
    cost = (S0 * Z[:, None] - S1 * Z) ** 2 / 2  # [121, 121]
    return sinkhorn(cost, CHANCES, CHANCES, temperature, rounds=200)


def covariance_of(plan: Tensor) -> float:
    """The sum over all pairs of their chance, times x0, times x1."""
    return ((S0 * Z) @ plan @ (S1 * Z)).item()


if __name__ == "__main__":
    run.section("The covariance of Sinkhorn's plan")
    plans = {temperature: plan_on_grid(temperature) for temperature in (10.0, 1.0, 0.1)}
    for temperature, plan in plans.items():
        exact = entropic_covariance(temperature)
        run.check(f"temperature {temperature:g}", covariance_of(plan), exact, 1e-6, places=6)
    run.show("plans", figures.plans(plans, S0 * Z, S1 * Z))
    run.remark(
        "As it cools, the plan shrinks from a round cloud to the line x0 = x1 / 2, where c = 1/2.",
        "Try the temperature 0.001. Are 200 rounds, and this grid, still enough?",
    )

# %% [markdown]
# ## Transport within a batch
#
# A plan for a whole data set would be a huge table. So in practice we draw a batch of $n$ data
# points and $n$ noises, and couple only those. That is **minibatch transport**. It is a true
# coupling, since every point is used once. But how cheap is it?
#
# On a line the cheapest matching is by rank: the smallest with the smallest, and so on. The two
# batches are independent, so if $m_i$ is the mean of the $i$-th smallest of $n$ standard normals,
#
# $$c = s_0 s_1\,\frac1n \sum_i m_i^2 .$$
#
# The $i$-th smallest lies at $z$ if $i - 1$ others lie below it, and $n - i$ above. So its density
# is proportional to $\phi(z)\,\Phi(z)^{i-1}\,\Phi(-z)^{n-i}$, where $\phi$ is the normal density
# and $\Phi$ its distribution function.


# %% 05. The cost, by the size of the batch
def minibatch_cost(n: int) -> float:
    """The exact cost of matching batches of n by rank."""
    below = torch.arange(n)[:, None]  # [n, 1] i - 1
    above = n - 1 - below  # [n, 1]
    log_normal = -(Z**2) / 2  # [121] log phi, up to a constant
    log_left = torch.special.log_ndtr(Z)  # [121] log Phi(z): that one other lies below z
    log_right = torch.special.log_ndtr(-Z)  # [121] and that one lies above
    log_chances = log_normal + below * log_left + above * log_right  # [n, 121]
    m = log_chances.softmax(dim=1) @ Z  # [n]
    c = S0 * S1 * (m**2).mean().item()
    return S0**2 + S1**2 - 2 * c


if __name__ == "__main__":
    run.section("The cost of minibatch transport, which is 0.25 for an endless batch")
    for n in (1, 2, 8, 64):
        x0, x1 = gaussian_pairs(0.0, 256_000)
        x0 = x0.reshape(-1, n).sort(dim=1).values  # [batches, n] each from smallest to largest
        x1 = x1.reshape(-1, n).sort(dim=1).values
        run.check(f"batches of {n}", ((x0 - x1) ** 2).mean(), minibatch_cost(n), tolerance=0.02)
    run.remark(
        "A batch of one is independence. On a line, 64 already come close to the optimum.",
        "Think of images. Among 64 noises of 784 numbers, how much nearer is the nearest one?",
    )

# %% [markdown]
# ## The Schrödinger bridge
#
# The temperature is more than a trick. Let particles wander by Brownian motion, gaining the
# variance $\tau$ in a unit of time. We see them spread as $x_0$ at first, and as $x_1$ at the end.
# What did they most likely do in between? The answer is the **Schrödinger bridge**, and the notes
# show that its pairs of ends are exactly Sinkhorn's, at the temperature $\tau$.
#
# Between its two ends a particle follows a *Brownian bridge*: the straight line, plus noise that
# is pinned to zero at both ends. With a standard normal $z$,
#
# $$x_t = (1 - t)\,x_0 + t\,x_1 + \sqrt{\tau\,t\,(1 - t)}\ z .$$


# %% 06. Between the ends
def brownian_bridge(x0: Tensor, x1: Tensor, t: Tensor, temperature: float, z: Tensor) -> Tensor:
    """x_t, for the ends x0 and x1 and the noise z, all [B, ...], and a time for each item, t [B].

    `per_item(t, x0)` shapes the times to multiply a batch.
    """
    # BEGIN SOLUTION
    along = per_item(t, x0)  # [B, 1, ..., 1]
    line = (1 - along) * x0 + along * x1  # [B, ...]
    variance = temperature * along * (1 - along)  # [B, 1, ..., 1] largest halfway
    return line + variance.sqrt() * z
    # END SOLUTION


def bridge_variance(c: float, t: Tensor, temperature: float) -> Tensor:
    """The variance of x_t, if the ends have the covariance c."""
    of_the_line = ((1 - t) * S0) ** 2 + (t * S1) ** 2 + 2 * t * (1 - t) * c
    return of_the_line + temperature * t * (1 - t)


if __name__ == "__main__":
    run.section("The variance of the Schrodinger bridge, halfway")
    halfway = torch.full([200_000], 0.5)
    for temperature in (1.0, 0.1):
        c = entropic_covariance(temperature)
        x0, x1 = gaussian_pairs(c, len(halfway))
        x = brownian_bridge(x0, x1, halfway, temperature, torch.randn_like(x0))
        exact = bridge_variance(c, halfway[0], temperature).item()
        run.check(f"temperature {temperature:g}", x.var(), exact, tolerance=0.01)
    run.remark(
        "As it cools the bridge becomes optimal transport, whose deviation halfway is 0.75.",
        "Try the temperature 10. Why is the bridge now wider than either of its ends?",
    )

# %% [markdown]
# ## Reflow, with noise
#
# Reflow trained a flow on some pairs, and took the flow's own ends for new pairs. Do the same with
# Brownian bridges in place of lines: learn their mean drift at each $x$ and $t$, follow it with
# fresh Brownian noise, and keep the ends. This is **iterated Markovian fitting**.
#
# For Gaussians we need no network. If the bridges of one round have the variance $V(t)$, the notes
# find that the next round's pairs have
#
# $$c = s_0 s_1 \exp\Big(-\frac\tau2 \int_0^1 \frac{dt}{V(t)}\Big).$$


# %% 07. Iterated Markovian fitting
def refit(c: float, temperature: float) -> float:
    """The covariance of the ends after one more round."""
    t = (torch.arange(10_000, dtype=torch.float64) + 0.5) / 10_000  # the middles of equal stretches
    integral = (1 / bridge_variance(c, t, temperature)).mean().item()
    return S0 * S1 * math.exp(-temperature / 2 * integral)


if __name__ == "__main__":
    run.section("Fitting again and again, from independent pairs, at the temperature 1")
    temperature = 1.0
    history = [0.0]
    for _ in range(10):
        history.append(refit(history[-1], temperature))
    run.report({"c after rounds 1, 2 and 3": history[1:4]}, places=6)
    limit = entropic_covariance(temperature)
    run.check("after 10 rounds, and Sinkhorn's", history[-1], limit, 1e-6, places=6)
    run.remark(
        "Two different methods reach one coupling. This one needs no table, so it suits images.",
        "Set the temperature to 0, which is reflow itself. How many rounds does it take?",
    )

# %% [markdown]
# ## Training on each coupling
#
# Back to the five blobs, and Section 5.2's network and loss, with straight lines. Only the pairs
# change. We couple batches of 128 by Sinkhorn, and give each noise a partner that is drawn from its
# own column of the plan. So that training need not wait, we make a store of such pairs first.
#
# We compare the flows by their *bend* $S$, which is 0 for straight paths, and by the mean of the
# data's true $\log p$ at their samples, which should be near that of real points.


# %% 08. Four flows
def coupled_pairs(temperature: float, batches: int, n: int = 128) -> tuple[Tensor, Tensor]:
    """Points of the five blobs and their noises, [batches n, 2] each."""
    x0, x1 = independent_pairs(batches * n)
    x0 = x0.reshape(batches, n, 2)
    x1 = x1.reshape(batches, n, 2)
    cost = torch.cdist(x0, x1) ** 2 / 2  # [batches, n, n] a row for each point
    equal = torch.full([n], 1 / n)  # [n] the chances of a batch's members
    plan = sinkhorn(cost, equal, equal, temperature, rounds=100)  # [batches, n, n]
    by_noise = plan.transpose(1, 2)  # [batches, n, n] now a row for each noise
    partners = torch.distributions.Categorical(by_noise).sample()  # [batches, n]
    x0 = x0.take_along_dim(partners[:, :, None], dim=1)  # [batches, n, 2] in the noises' order
    return x0.flatten(0, 1), x1.flatten(0, 1)


if __name__ == "__main__":
    run.section("Five blobs")
    independent, reflowed = reflow(run)  # Section 5.2's two flows
    flows = {"independent": independent}
    for name, temperature in {"warm": 1.0, "cold": 0.1}.items():
        store = coupled_pairs(temperature, batches=4 if run.trial else 128)
        flows[f"{name} Sinkhorn"] = train_flow(run, from_store(*store))
    flows["reflow"] = reflowed

    blobs = five_blobs()
    log_p = partial(log_density, blobs)
    run.report({"mean log p of real points": log_p(blobs.sample(10_000)).mean()})
    fresh = torch.randn(run.args.samples, 2).to(run.device)  # the same noises for every flow
    paths = {}
    for name, flow in flows.items():
        paths[name] = trace(flow, fresh, steps=50)  # [51, samples, 2]
        ends = [trace(flow, fresh, steps=1)[-1], trace(flow, fresh, steps=4)[-1], paths[name][-1]]
        gap = (shares(blobs, ends[-1]) - blobs.weights).abs().max()
        run.report({f"{name}: bend S": bend(paths[name])})
        run.report({f"{name}: log p, 1, 4, 50 steps": [log_p(end).mean() for end in ends]})
        run.report({f"{name}: worst gap in a share": gap})
    ratio = bend(paths["cold Sinkhorn"]) / bend(paths["independent"])
    run.require("bend: cold Sinkhorn over independent", ratio, most=0.5)
    run.show("flows", figures.flows({name: (p, bend(p)) for name, p in paths.items()}, log_p))
    run.remark(
        "After a full run, cold pairs take most of the bend out, in one training. Reflow is "
        "straighter still, but it trains twice, and never sees real data the second time.",
        "Couple batches of n=4. How much of the gain is left?",
    )
    run.finish()
