# %% [markdown]
"""
# Flow maps: one step, with no teacher

A flow gives the velocity at one moment, so a sampler must take many small steps. A *flow map* says
where a point will be at any later moment, in one jump. Section 5.3 learned such a jump from a
trained teacher. Here we learn it from the data alone, by *MeanFlow*.

On a line the true map can be computed, so we can hold the network to it. We end with a second road
to one step, which matches laws and not paths, and with a tempting short cut that collapses.

Time 0 is data, and time 1 is noise. A jump goes from the time t down to the time r.

Notes: Section 5.8. Run the cells in order, or

```sh
python lecture_5/flow_maps.py
```
"""

# %% 01. Setup
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from cis6270 import plots
from cis6270.runner import Count, Run, lecture_parser
from cis6270.tensors import per_item
from cis6270.training import Trainer
from lecture_3.dsm_loss import MLP
from lecture_3.exact_denoiser import Mixture, exact_model, gaussian, log_density, mixture_score
from lecture_5.flow_matching import FLOW, trace
from lecture_5.helpers import map_figures as figures

if __name__ == "__main__":
    steps = Count(4000, "training steps")
    samples = Count(2000, "noises at which the maps are compared", most=100_000)
    run = Run(lecture_parser("flow_maps", "Flow maps", steps, samples), flags="")
    run.introduce()
    run.remark(
        "Only cell 06 trains a network, a small one, on points of a line.",
        'For a quick look, write flags="--steps 20" in this cell and run it again.',
    )

# %% [markdown]
# ## The exact map, on a line
#
# Our data are two humps, $0.3\,N(-2, 1/4) + 0.7\,N(1, 1/4)$, on the straight path of Section 5.2:
# $x = (1 - t)\,x_0 + t\,\epsilon$.
#
# The paths of a flow never meet, so on a line they cannot overtake each other. A point that has a
# third of all points to its left keeps that third for ever. Write $F_t(x)$ for the share to the
# left of $x$ at the time $t$. Then the flow takes $x$ to the one point $x_r$ with
#
# $$F_r(x_r) = F_t(x).$$
#
# $F_r$ only rises, so we can find that point by halving an interval again and again.


# %% 02. The flow keeps quantiles
def two_humps() -> Mixture:
    weights = torch.tensor([0.3, 0.7], dtype=torch.float64)
    means = torch.tensor([[-2.0], [1.0]], dtype=torch.float64)
    stds = torch.tensor([0.5, 0.5], dtype=torch.float64)
    return Mixture(weights, means, stds)


def share_below(data: Mixture, x: Tensor, t: float) -> Tensor:
    """F_t at the points x [B, 1], for a mixture of M humps on the line: [B, 1]."""
    centres = (1 - t) * data.means[:, 0]  # [M] of the noised humps
    deviations = (((1 - t) * data.stds) ** 2 + t**2).sqrt()  # [M]
    of_each_hump = torch.special.ndtr((x - centres) / deviations)  # [B, M] a normal's share below
    return (data.weights * of_each_hump).sum(dim=1, keepdim=True)


def exact_map(data: Mixture, x: Tensor, t: float, r: float) -> Tensor:
    """Where the flow takes the points x [B, 1], from the time t to the time r: [B, 1]."""
    wanted = share_below(data, x, t)  # [B, 1]
    low = torch.full_like(wanted, -20)  # [B, 1] the answer lies between these two
    high = torch.full_like(wanted, 20)
    for _ in range(55):  # enough halvings for every digit of a float64
        middle = (low + high) / 2
        too_far_left = share_below(data, middle, r) < wanted  # [B, 1] true or false
        low = torch.where(too_far_left, middle, low)
        high = torch.where(too_far_left, high, middle)
    return (low + high) / 2


if __name__ == "__main__":
    run.section("Where does the noise 0.5 land?")
    humps = two_humps()
    velocity = exact_model(humps, FLOW, "velocity")  # what perfect flow matching would learn
    start = torch.tensor([[0.5]], dtype=torch.float64)  # [1, 1]
    landing = exact_map(humps, start, t=1, r=0).item()
    by_steps = [trace(velocity, start, count)[-1].item() for count in (1, 4, 16)]
    run.report({"by the exact map": landing, "by 1, 4 and 16 Euler steps": by_steps})
    run.check("by 400 Euler steps", trace(velocity, start, 400)[-1].item(), landing, 0.005)
    run.remark(
        "One step lands on the data's mean, 0.1, where there is little data. Many find the map.",
        "Start from -0.5, and from -0.55. How far apart do these two neighbours land?",
    )

# %% [markdown]
# ## Why a map is hard to learn
#
# Between the humps there is almost no data, so almost no noise may land there. The map must cross
# that gap in a very short stretch of noises. Differentiate $F_0(x_0) = F_1(x)$: the map's slope is
# a ratio of densities,
#
# $$\frac{dx_0}{dx} = \frac{p_1(x)}{p_0(x_0)} .$$
#
# A velocity is smooth, and builds this cliff over many steps. A map must hold it all at once.


# %% 03. The cliff
def slope_of_map(data: Mixture, noise: Tensor) -> Tensor:
    """The slope [B] of the map from t = 1 to 0, at each `noise` [B, 1]."""
    x0 = exact_map(data, noise, t=1, r=0)  # [B, 1]
    log_p1 = log_density(data, noise, a=0.0, sigma=1.0)  # [B]
    log_p0 = log_density(data, x0)  # [B]
    return (log_p1 - log_p0).exp()


if __name__ == "__main__":
    run.section("The noise that lands halfway between the humps")
    middle = torch.tensor([[-0.5]], dtype=torch.float64)
    source = exact_map(humps, middle, t=0, r=1)  # [1, 1] the map runs backwards too
    run.report({"that noise": source.item(), "the slope there": slope_of_map(humps, source).item()})
    run.report({"the slope at the noise 0.5": slope_of_map(humps, start).item()})
    run.remark(
        "In the gap the map is some sixty times as steep as on a hump.",
        "In two_humps, make both deviations 0.3. How steep is the cliff then?",
    )

# %% [markdown]
# ## The mean velocity
#
# We describe a jump by its **mean velocity** $u$: how far the point moves, over how long it takes.
# Write $v$ for the flow's velocity at one moment. Along one path,
#
# $$(t - r)\,u(x_t, t, r) = x_t - x_r = \int_r^t v\ ds .$$
#
# Hold $r$ still, and differentiate both sides in $t$, moving along the path. The integral's slope
# is just $v$ at its upper end, so $u + (t - r)\,du/dt = v$. This is the **MeanFlow identity**:
#
# $$u = v - (t - r)\,\frac{du}{dt}, \qquad
# \frac{du}{dt} = v \cdot \frac{\partial u}{\partial x} + \frac{\partial u}{\partial t} .$$
#
# The integral is gone. Everything in it is known at the one point $(x, t)$.


# %% 04. The identity, checked
def mean_velocity(data: Mixture, x: Tensor, t: float, r: float) -> Tensor:
    """The exact u at the points x [B, 1], for r < t."""
    return (x - exact_map(data, x, t, r)) / (t - r)


def terms_of_identity(data: Mixture, x: Tensor, t: float, r: float) -> list[Tensor]:
    """u, v and du/dt, each [B, 1]. The last is a difference over a short stretch of the path."""
    u = mean_velocity(data, x, t, r)
    v = exact_model(data, FLOW, "velocity")(x, torch.full([len(x)], t, dtype=x.dtype))
    h = 1e-5
    later = mean_velocity(data, x + h * v, t + h, r)  # x moves too, as the flow carries it
    earlier = mean_velocity(data, x - h * v, t - h, r)
    return [u, v, (later - earlier) / (2 * h)]


if __name__ == "__main__":
    run.section("The jump from x = 0.5 at t = 0.8, down to r = 0.2")
    t, r = 0.8, 0.2
    u, v, du_dt = (term.item() for term in terms_of_identity(humps, start, t, r))
    run.report({"u, v, du/dt": [u, v, du_dt]})
    run.check("v - (t - r) du/dt, and u", v - (t - r) * du_dt, u, tolerance=1e-6)
    run.remark(
        "Here v even has the wrong sign: the path is about to turn. The second term knows that.",
        "Raise r to 0.79. What becomes of the gap between u and v?",
    )

# %% [markdown]
# ## The MeanFlow loss
#
# The identity gives a network a target for its own answer. Two things in it are unknown.
#
# - **The velocity $v$.** As in flow matching we put one line's own velocity, $V = \epsilon - x_0$,
#   in *both* of its places. The target is linear in $v$, so its mean given $x$ is still right.
# - **The slope $du/dt$.** We take the network's own. It is the rate at which the output changes
#   when the inputs $(x, t, r)$ move at the rates $(V, 1, 0)$: a *Jacobian-vector product*, which
#   `torch.func.jvp` finds along with the output.
#
# As in Section 5.3, no gradient flows through the target:
#
# $$\mathcal L = \operatorname{mean}\Big(u(x, t, r) -
# \text{stop-gradient}\big[V - (t - r)\,\tfrac{du}{dt}\big]\Big)^2 .$$

# %% 05. A loss with no teacher
MeanModel = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x [B, ...], t [B], r [B]) -> u [B, ...]


def meanflow_loss(model: MeanModel, x0: Tensor, eps: Tensor, t: Tensor, r: Tensor) -> Tensor:
    """The loss above, as a scalar tensor: the mean over all items and all their entries.

    x0 and eps are [B, ...]. t and r are [B], with r <= t; `per_item` shapes them to multiply x0.
    `torch.func.jvp(f, inputs, rates)` takes two tuples of tensors, and returns f and its rate.
    """
    # BEGIN SOLUTION
    along = per_item(t, x0)  # [B, 1, ..., 1]
    x = (1 - along) * x0 + along * eps  # [B, ...]
    v = eps - x0  # [B, ...] the line's own velocity, V
    rates = (v, torch.ones_like(t), torch.zeros_like(r))  # of x, t and r, as t grows
    u, du_dt, *_ = torch.func.jvp(model, (x, t, r), rates)  # [B, ...] each
    target = v - per_item(t - r, x0) * du_dt  # [B, ...]
    return ((u - target.detach()) ** 2).mean()
    # END SOLUTION


def from_one_point(x: Tensor, t: Tensor, r: Tensor) -> Tensor:
    """The exact u if all the data lie at 2. Every path is then a straight line from there."""
    return (x - 2) / per_item(t, x)


if __name__ == "__main__":
    run.section("Data that all lie at 2")
    twos = torch.full((1000, 1), 2.0)
    noises = torch.randn(1000, 1)
    ends = (torch.full([1000], 0.8), torch.full([1000], 0.2))  # t and r
    run.check("loss of the exact u", meanflow_loss(from_one_point, twos, noises, *ends), 0.0, 1e-9)
    run.report({"loss of u = x": meanflow_loss(lambda x, t, r: x, twos, noises, *ends)})
    run.remark(
        "With one data point no lines cross, so the exact answer's loss is 0. Otherwise it is not.",
        "In meanflow_loss, let x stand still: give it the rate 0. Is the exact u's loss still 0?",
    )

# %% [markdown]
# ## Training
#
# The network is Lecture 3's, with the length of the jump as one more coordinate. Half of the time
# we set $r = t$. The loss is then plain flow matching, which anchors the short jumps, and the
# identity builds the long ones upon them.
#
# To sample, jump: $x_r = x - (t - r)\,u(x, t, r)$. One jump from 1 to 0 is enough.
#
# Our measure is the root mean square (RMS) of the gap to the exact map, over noises that are spread
# as the normal law is. The rival is Euler's method with the *exact* velocity.


# %% 06. One step against four
class MeanNetwork(nn.Module):
    """A `MeanModel` for points [B, 1] of the line."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = MLP(dimensions=2)

    def forward(self, x: Tensor, t: Tensor, r: Tensor) -> Tensor:
        with_length = torch.cat([x, (t - r)[:, None]], dim=1)  # [B, 2]
        return self.mlp(with_length, t)[:, :1]  # of its two outputs we need one


def draw_jumps(n: int) -> tuple[Tensor, Tensor]:
    """Times t [n], and r [n] no later than those."""
    # A little wider than [0, 1], and then clipped: so the ends, which sampling needs, are met too.
    two = (1.2 * torch.rand(n, 2) - 0.1).clamp(0, 1)  # [n, 2]
    t = two.amax(dim=1)  # [n]
    r = two.amin(dim=1)  # [n]
    return t, torch.where(torch.rand(n) < 0.5, t, r)


def train_meanflow(run: Run, data: Mixture) -> MeanModel:
    trainer = Trainer(MeanNetwork().to(run.device), seed=run.args.seed)

    def batch_loss() -> Tensor:
        x0 = data.sample(512).float().to(run.device)  # [B, 1]
        t, r = draw_jumps(len(x0))  # [B] each
        eps = torch.randn_like(x0)  # [B, 1]
        return meanflow_loss(trainer.network, x0, eps, t.to(run.device), r.to(run.device))

    return trainer.fit(batch_loss, run.args.steps, run.args.quiet)


def jump_to_data(model: MeanModel, x: Tensor, jumps: int) -> Tensor:
    """Take the noises x [B, ...] from t = 1 to 0, in so many equal jumps."""
    for t, r in pairwise(FLOW.timesteps(jumps, device=x.device)):
        u = model(x, t.expand(len(x)), r.expand(len(x)))  # [B, ...]
        x = x - (t - r) * u
    return x


if __name__ == "__main__":
    run.section("The RMS gap to the exact map")
    model = train_meanflow(run, humps)
    evenly = (torch.arange(run.args.samples, dtype=torch.float64) + 0.5) / run.args.samples
    noises = torch.special.ndtri(evenly)[:, None]  # [samples, 1] quantiles of the normal law
    exact = exact_map(humps, noises, t=1, r=0)  # [samples, 1]

    landings = {}
    for count in (1, 2, 4, 8):
        landings[f"Euler, {count}"] = trace(velocity, noises, count)[-1]
    for count in (1, 2):
        landings[f"MeanFlow, {count}"] = jump_to_data(model, noises.float().to(run.device), count)
    gaps = {name: ((x.cpu() - exact) ** 2).mean().sqrt() for name, x in landings.items()}
    run.report(gaps)
    ratio = gaps["MeanFlow, 1"] / gaps["Euler, 4"]
    run.require("one MeanFlow step over four of Euler's", ratio, most=1, when=len(noises) >= 500)

    shown = {name: landings[name].cpu() for name in ("Euler, 1", "Euler, 4", "MeanFlow, 1")}
    run.show("maps", figures.maps(noises, exact, shown, partial(log_density, humps)))
    run.remark(
        "After a full run, one evaluation of the network beats four of the exact velocity. What "
        "error is left lies mostly at the cliff.",
        "In draw_jumps, always set r to t. What does one jump give then?",
    )

# %% [markdown]
# ## Matching the law, and not the paths
#
# A generator need not send each noise where the flow would. It is enough that its samples have the
# right *law*. Take the simplest generator, $x_0 = g\,z$, and a teacher whose data are $N(0, 1/4)$.
# The right $g$ is 1/2. We add noise to a sample, $x = g\,z + \epsilon$, and ask the teacher's score
# which way likelier points lie.
#
# **Score distillation** (SDS) simply pushes the sample that way. **Distribution matching** (DMD)
# also pushes it *away* from where the generator's own samples are dense, by their score. As
# $dx/dg = z$, the two gradients in $g$ are
#
# $$\text{SDS:}\ \ E\big[-S_\text{teacher}(x)\,z\big], \qquad
# \text{DMD:}\ \ E\big[\big(S_\text{own}(x) - S_\text{teacher}(x)\big)\,z\big].$$
#
# The second is the gradient of a KL divergence. In practice $S_\text{own}$ is one more network,
# trained all the while on the generator's samples. Here we know it.


# %% 07. SDS collapses, and DMD does not
def matching_gradient(own_score: Tensor, teacher_score: Tensor, z: Tensor) -> Tensor:
    """DMD's gradient in g, as a scalar tensor, from B samples. All three arguments are [B, 1]."""
    # BEGIN SOLUTION
    in_x = own_score - teacher_score  # [B, 1] the gradient in each noised sample
    return (in_x * z).mean()
    # END SOLUTION


def descend(repel: bool, steps: int = 200) -> list[float]:
    """g at each step of gradient descent from 1. With `repel` it is DMD, and without it SDS."""
    history = [1.0]
    for _ in range(steps):
        g = history[-1]
        z = torch.randn(1000, 1, dtype=torch.float64)  # [B, 1]
        x = g * z + torch.randn_like(z)  # [B, 1] noised with a = sigma = 1
        teacher_score = mixture_score(gaussian(std=0.5), x, sigma=1.0)  # [B, 1]
        own_score = mixture_score(gaussian(std=abs(g)), x, sigma=1.0)  # [B, 1]
        if not repel:
            own_score = torch.zeros_like(x)
        history.append(g - 0.2 * matching_gradient(own_score, teacher_score, z).item())
    return history


if __name__ == "__main__":
    run.section("The generator's g, which should be 0.5")
    by_sds = descend(repel=False)
    by_dmd = descend(repel=True)
    run.check(
        "by SDS", by_sds[-1], 0.0, tolerance=0.05
    )  # the batches' noise keeps it 0.01 or so off
    run.check("by DMD", by_dmd[-1], 0.5, tolerance=1e-3)
    lines = {"DMD": (range(len(by_dmd)), by_dmd), "SDS": (range(len(by_sds)), by_sds)}
    run.show("collapse", plots.chart("SDS loses all variety", lines, "step", "the spread g"))
    run.remark(
        "SDS ends with one sample, the likeliest. DMD stops when the two scores agree.",
        "Start both from g = 0.1. Which one can make the samples more varied?",
    )
    run.finish()
