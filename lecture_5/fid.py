# %% [markdown]
"""
# Measuring a generator: FID, KID, precision and recall

How good are a model's images? No sample has a right answer to be compared with, so we compare two
whole sets: the generated images and the real ones. A fixed network turns each image into a list of
D numbers, its *features*. We fit a Gaussian to each set of features, and ask how far apart the two
Gaussians are. With the network called Inception, that is the Fréchet Inception distance, FID.

We build the distance up from one dimension, then see what it gets wrong and what it cannot tell.

Notes: Section 5.1. Run the cells in order, or

```sh
python lecture_5/fid.py
python lecture_5/fid.py --checkpoint outputs/image_diffusion/model.pt
python lecture_5/fid.py --real photos/ --generated samples/ --network dinov2
```
"""

# %% 01. Setup
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from cis6270.data import toy_dataset, toy_images
from cis6270.runner import Count, Run, lecture_parser
from lecture_4.image_diffusion import shared_model
from lecture_5.helpers import fid_figures as figures
from lecture_5.helpers.features import feature_network
from lecture_5.helpers.linalg import factorise, nuclear_norm
from lecture_5.helpers.moments import checked_moments
from lecture_5.helpers.scorecard import count_for_floor, equal_rows, network_and_counts
from lecture_5.helpers.sides import add_side_flags, both_sides, check_side_flags
from lecture_5.helpers.statistics import UNNAMED, Statistics, keeping_rows, require_comparable

if __name__ == "__main__":
    # The last cell trains Lecture 4's image model if none is saved. --steps 20 cuts that short.
    meaning = "most repeats of the bias experiment; 50 or fewer also trains a missing model briefly"
    steps = Count(100, meaning, most=10_000)
    samples = Count(1000, "images drawn from a model", least=2)
    parser = lecture_parser("fid", "Measuring a generator", steps, samples)
    add_side_flags(parser)
    run = Run(parser, flags="")
    check_side_flags(run)
    run.introduce()
    run.remark(
        "Only the last cell needs a model. All the others work on sets whose truth we know.",
        'Write flags="--real photos/ --generated samples/" to score two folders of your own.',
    )

# %% [markdown]
# ## One dimension first
#
# Pair each draw $X$ of one Gaussian with a draw $Y$ of the other, and average $(X - Y)^2$. The
# squared *Fréchet distance* $d^2$ is the least that this can be, over all ways of pairing them.
# A way of pairing is called a *coupling*.
#
# On a line the best way is in order, smallest with smallest: $X = \mu + s z$ with
# $Y = \mu_r + s_r z$, for one and the same standard normal $z$. Here $\mu$ is a mean and $s$ a
# standard deviation. The subscript $r$, and `_ref` in code, marks the real, or reference, set. So
#
# $$d^2 = (\mu - \mu_r)^2 + (s - s_r)^2 .$$


# %% 02. The distance on a line
def distance_on_a_line(mu: float, s: float, mu_ref: float, s_ref: float) -> float:
    """d^2 between two Gaussians in one dimension, from their means and standard deviations."""
    return (mu - mu_ref) ** 2 + (s - s_ref) ** 2


if __name__ == "__main__":
    run.section("Mean 1 and deviation 2, against mean 3 and deviation 3")
    X = 1 + 2 * torch.randn(20_000)
    Y = 3 + 3 * torch.randn(20_000)
    run.report({"mean (X - Y)^2, paired at random": ((X - Y) ** 2).mean()})
    gaps_in_order = X.sort().values - Y.sort().values  # [20000]
    exact = distance_on_a_line(1.0, 2.0, 3.0, 3.0)
    # With 20,000 draws, chance moves the mean square by about 0.1. We allow five times that.
    run.check("mean (X - Y)^2, paired in order", (gaps_in_order**2).mean(), exact, tolerance=0.5)
    run.remark(
        "Paired in order, the draws are 5 apart in square: 4 for the means, 1 for the spreads.",
        "Draw Y as 1 + 2 * torch.randn(20_000), like X. Which pairing sees that the laws agree?",
    )

# %% [markdown]
# ## Many dimensions: the textbook form
#
# Multiply out the last term: $(s - s_r)^2 = s^2 + s_r^2 - 2\sqrt{s \cdot s_r^2 \cdot s}$. In $D$
# dimensions a variance $s^2$ becomes a covariance matrix $\Sigma$, and the formula keeps its shape:
#
# $$d^2 = \|\mu - \mu_r\|^2 + \operatorname{tr}\Sigma + \operatorname{tr}\Sigma_r -
# 2 \operatorname{tr}\left[\left(\Sigma^{1/2}\,\Sigma_r\,\Sigma^{1/2}\right)^{1/2}\right] .$$
#
# The *trace* $\operatorname{tr}$ sums a matrix's diagonal. The *root* $\Sigma^{1/2}$ is the
# symmetric matrix whose square is $\Sigma$: it has the same eigenvectors, and the roots of the
# eigenvalues. In the last term the matrix's root comes first, and then the trace.
#
# Papers often write that trace as $\operatorname{tr}[(\Sigma\Sigma_r)^{1/2}]$. The product
# $\Sigma\Sigma_r$ is not symmetric, but it has the same eigenvalues as our matrix, and either trace
# means the sum of their roots.
#
# In this script `sigma` is always the covariance $\Sigma$, and never a noise level.


# %% 03. The textbook form
def matrix_root(sigma: Tensor) -> Tensor:
    """The symmetric matrix [D, D] whose square is the covariance `sigma`."""
    variances, axes = torch.linalg.eigh(sigma)  # [D] eigenvalues, and [D, D] eigenvectors
    deviations = variances.clamp(min=0).sqrt()  # [D] rounding can take a variance of 0 below 0
    return axes @ torch.diag(deviations) @ axes.T


def textbook_distance(mu: Tensor, sigma: Tensor, mu_ref: Tensor, sigma_ref: Tensor) -> Tensor:
    """d^2 as the papers write it, from means [D] and covariances [D, D]."""
    root = matrix_root(sigma)  # [D, D]
    shared = matrix_root(root @ sigma_ref @ root)  # [D, D] on a line, this is s * s_r
    return ((mu - mu_ref) ** 2).sum() + sigma.trace() + sigma_ref.trace() - 2 * shared.trace()


# The example of the notes: two Gaussians in the plane, with the same mean.
ORIGIN = torch.zeros(2, dtype=torch.float64)
TILTED = torch.tensor([[2, 1], [1, 2]], dtype=torch.float64)  # its ellipse lies along a diagonal
UPRIGHT = torch.tensor([[1, 0], [0, 4]], dtype=torch.float64)  # deviations 1 across and 2 up

if __name__ == "__main__":
    run.section("The textbook form")
    circle = 9 * torch.eye(2, dtype=torch.float64)  # deviation 3 in every direction
    across = distance_on_a_line(0.0, 3.0, 0.0, 1.0)
    up = distance_on_a_line(0.0, 3.0, 0.0, 2.0)
    found = textbook_distance(ORIGIN, circle, ORIGIN, UPRIGHT)
    run.check("circle to upright, against axis by axis", found, across + up, tolerance=1e-9)
    textbook = textbook_distance(ORIGIN, TILTED, ORIGIN, UPRIGHT)
    run.report({"tilted to upright": textbook}, places=5)
    run.remark(
        "Where two Gaussians share their axes, d^2 is the sum of the distances along each axis.",
        "Swap TILTED and UPRIGHT in the last call. The formula looks lopsided: is the distance?",
    )

# %% [markdown]
# ## The same distance, from factors
#
# Matrix roots are slow, and we can do without them. A *factor* of $\Sigma$ is any matrix $F$ with
# $F F^\top = \Sigma$. It plays the part of $s$, since $\mu + F z$ is a draw of the Gaussian. The
# notes find the best pairing of two such draws, which gives
#
# $$d^2 = \|\mu - \mu_r\|^2 + \|F\|^2 + \|F_r\|^2 - 2\,\|F^\top F_r\|_* .$$
#
# $\|F\|^2$ sums the squared entries of $F$, and equals $\operatorname{tr}\Sigma$. The *nuclear
# norm* $\|\cdot\|_*$ sums a matrix's *singular values*: how much it stretches each of its axes.
#
# Every distance from here on is worked out by this one function.


# %% 04. The distance, from factors
def frechet_distance(mu: Tensor, factor: Tensor, mu_ref: Tensor, factor_ref: Tensor) -> Tensor:
    """d^2 as above, a scalar tensor, from means [D] and factors [D, any number of columns].

    Any way to the number will do. A hint: `nuclear_norm(A @ B)` sums a product's singular values.
    `nuclear_norm(A, times=B)` is the same number, found sooner for the next cell's factors.
    """
    # BEGIN SOLUTION
    between_means = ((mu - mu_ref) ** 2).sum()
    spread = (factor**2).sum()  # the variance, summed over all D features
    spread_ref = (factor_ref**2).sum()
    shared = nuclear_norm(factor.T, times=factor_ref)  # how much of it the best pairing matches
    return between_means + spread + spread_ref - 2 * shared
    # END SOLUTION


if __name__ == "__main__":
    run.section("Tilted to upright again, from two factors of TILTED")
    factors = {"its root": matrix_root(TILTED), "its triangle": torch.linalg.cholesky(TILTED)}
    for name, factor in factors.items():
        run.report({f"{name}, row by row": factor.flatten()})
        found = frechet_distance(ORIGIN, factor, ORIGIN, matrix_root(UPRIGHT))
        run.check(f"from {name}, against the textbook", found, textbook, tolerance=1e-9, places=5)
    run.remark(
        "The two factors differ, and both give the textbook's distance: any factor will do.",
        "Add -matrix_root(TILTED) to the factors. Why is it a factor too?",
    )

# %% [markdown]
# ## From means and covariances
#
# FID tools store a set as its $\mu$ and $\Sigma$, so this is the function that other code calls.
# `factorise` finds *Cholesky's* factor, a triangle with zeros on one side of the diagonal, and
# copes with a covariance that is flat in some direction.
#
# The usual triangle is the lower one. With `upper=True` we get an upper triangle that also has
# $F F^\top = \Sigma$ (it is not the lower one's transpose). If $F$ is lower and $F_r$ upper, then
# $F^\top F_r$ multiplies two upper triangles, and `nuclear_norm` can skip their zeros.
#
# A common mistake is to take $\Sigma^{1/2}\Sigma_r^{1/2}$, the product of the roots, for the root
# of the product. The example shows both; the notes work out its true distance by hand:
#
# $$d^2 = 9 - 2\sqrt{10 + 2\sqrt{12}} .$$


# %% 05. The public function
def calculate_fid_from_inception_stats(mu: Any, sigma: Any, mu_ref: Any, sigma_ref: Any) -> Tensor:
    """The distance from means [D] and covariances [D, D], as a float64 scalar on the CPU."""
    mu, sigma, mu_ref, sigma_ref = checked_moments(mu, sigma, mu_ref, sigma_ref)
    factor = factorise(sigma)  # a lower triangle
    factor_ref = factorise(sigma_ref, upper=True)  # an upper one, only for speed
    distance = frechet_distance(mu, factor, mu_ref, factor_ref)
    return distance.clamp(min=0)  # rounding can take a distance of 0 below 0


def worked_example() -> tuple[float, float]:
    """TILTED against UPRIGHT: the distance, and what multiplying the roots gives."""
    right = calculate_fid_from_inception_stats(ORIGIN, TILTED, ORIGIN, UPRIGHT)
    product_of_roots = matrix_root(TILTED) @ matrix_root(UPRIGHT)  # [2, 2]
    wrong = TILTED.trace() + UPRIGHT.trace() - 2 * product_of_roots.trace()
    return right.item(), wrong.item()


if __name__ == "__main__":
    run.section("[[2, 1], [1, 2]] against diag(1, 4)")
    right, wrong = worked_example()
    by_hand = 9 - 2 * math.sqrt(10 + 2 * math.sqrt(12))
    run.check("distance", right, by_hand, tolerance=1e-9, places=5)
    run.report({"multiplying the two roots, wrongly": wrong}, places=5)
    run.remark(
        "The wrong formula is only 4% too large, which is why it can go unnoticed.",
        "Put 2 * TILTED for each UPRIGHT: a new distance. Why does the wrong formula get it?",
    )

# %% [markdown]
# ## Mean and covariance, from a stream
#
# A set is $n$ rows $X_1, \dots, X_n$ of features, one for each image. Its Gaussian has their mean
# $\mu$, and their covariance
#
# $$\Sigma = \frac{1}{n - 1} \sum_i (X_i - \mu)(X_i - \mu)^\top .$$
#
# The rows come from the network a batch at a time, and there may be millions. We want to look at
# each batch once, and let it go. But the formula needs $\mu$, which we know only at the end.
#
# The way out is to measure the rows from some other point $c$, the *origin*, and to correct for
# that afterwards. For any $c$,
#
# $$\sum_i (X_i - \mu)(X_i - \mu)^\top
# = \sum_i (X_i - c)(X_i - c)^\top - n\,(\mu - c)(\mu - c)^\top .$$
#
# On paper $c = 0$ will do. On a computer it will not: if the rows lie far from $c$, the two terms
# on the right are huge and nearly equal, and rounding eats their difference. So $c$ must lie among
# the rows, though we have to choose it before we have seen most of them.


# %% 06. Streaming statistics
def streaming_moments(batches: Iterator[Tensor]) -> tuple[int, Tensor, Tensor]:
    """(n, mu [D], Sigma [D, D]) of all the rows in a stream of batches [B, D].

    B differs from batch to batch, and may be 1; there are at least two rows in all.
    The stream can be read only once. Keep no list of batches, or of their statistics: the memory
    that you use must not grow with the stream's length.
    Batches are float32 or float64. Do all the arithmetic in float64, and answer in it.
    Sigma must be right to four digits even for rows of spread 1 that lie 1e8 from zero.
    """
    # BEGIN SOLUTION
    n = 0
    for batch in batches:
        rows = batch.double()  # [B, D]
        if n == 0:  # the first batch tells us D, and roughly where the rows lie
            D = rows.shape[1]
            origin = rows.mean(dim=0)  # [D] c, which stays fixed from here on
            total = rows.new_zeros(D)  # [D] the sum of X - c so far
            products = rows.new_zeros(D, D)  # [D, D] and the sum of (X - c)(X - c)^T
        shifted = rows - origin  # [B, D] small numbers, wherever the rows lie
        total += shifted.sum(dim=0)
        products += shifted.T @ shifted  # one matrix product sums over the batch's rows
        n += len(rows)
    offset = total / n  # [D] mu - c
    scatter = products - n * torch.outer(offset, offset)  # [D, D] the same sum, but about mu
    return n, origin + offset, scatter / (n - 1)
    # END SOLUTION


def gather(
    batches: Iterable[Tensor], network: str = UNNAMED, size: int | None = None
) -> Statistics:
    """A stream's `Statistics`: its `mu`, `sigma` and `count`, and its first few thousand `rows`.

    `network` and `size` record how the images were seen, so that only like is compared with like.
    """
    kept: list[Tensor] = []  # `keeping_rows` fills it as the batches go by, for the later scores
    count, mu, sigma = streaming_moments(keeping_rows(batches, kept))
    return Statistics(mu, sigma, count, torch.cat(kept), network, size)


if __name__ == "__main__":
    run.section("1000 rows of variance 1, at 1e8 from zero, in batches of 1, 299 and 700")
    far = 1e8 + torch.randn(1000, 2, dtype=torch.float64)  # [1000, 2]
    streamed = gather(iter(far.split([1, 299, 700])))
    all_at_once = far.var(dim=0)  # [2] torch's own, which needs every row in memory
    run.check("variances, streamed", streamed.sigma.diagonal(), all_at_once, tolerance=1e-6)
    run.report({"mean square less squared mean": (far**2).mean(dim=0) - far.mean(dim=0) ** 2})
    run.remark(
        "The schoolbook formula, which has c = 0, gets no digit right here, even in float64.",
        "Lower 1e8 to 1e7, and then to 1e6. How many digits does each factor of ten give back?",
    )

# %% [markdown]
# ## From two sets of features
#
# The sum that defines $\Sigma$ is already $F F^\top$, if column $i$ of $F$ is
# $(X_i - \mu) / \sqrt{n - 1}$. With fewer images than features this factor is the smaller one, and
# it costs nothing to find: so few rows have all been kept.


# %% 07. The distance between two sets
def factor_of(features: Statistics, upper: bool = False) -> Tensor:
    """A factor of this set's covariance: the rows themselves if they are few, else a triangle."""
    rows = features.all_rows()  # [n, D], or None if they were not all kept
    if rows is None or len(rows) > len(features.mu):
        return factorise(features.sigma, upper)  # [D, D]
    centred = rows - features.mu  # [n, D]
    return centred.T / math.sqrt(len(rows) - 1)  # [D, n]


def fid(first: Statistics, second: Statistics) -> float:
    """The distance between the Gaussians of two sets of features."""
    require_comparable(first, second)  # from the same network, and images of the same size
    factor = factor_of(first)
    factor_ref = factor_of(second, upper=True)  # as in the last cell, only for speed
    distance = frechet_distance(first.mu.double(), factor, second.mu.double(), factor_ref)
    return distance.clamp(min=0).item()


if __name__ == "__main__":
    run.section("5 rows against 100, of 8 features each")
    few = torch.randn(5, 8, dtype=torch.float64)
    many = 1 + torch.randn(100, 8, dtype=torch.float64)
    run.report({"the factor of 5 rows has the shape": list(factor_of(gather([few])).shape)})
    run.report({"the factor of 100 rows has the shape": list(factor_of(gather([many])).shape)})
    plainly = textbook_distance(few.mean(dim=0), few.T.cov(), many.mean(dim=0), many.T.cov())
    from_rows = fid(gather([few]), gather([many]))
    run.check("from the rows, against the textbook", from_rows, plainly, tolerance=1e-5)
    run.remark(
        "The true distance is 8, a gap of 1 in each of 8 means. Five rows are too few to tell.",
        "Raise both counts to 10_000. How near to 8 does the distance come?",
    )

# %% [markdown]
# ## The distance is biased
#
# Draw two sets of $n$ from the *same* standard Gaussian in $D$ dimensions. The true distance is 0.
# But chance makes their means and covariances differ, and every difference counts upwards. So the
# estimate is too large on average, which is called a *bias*. The notes derive its size:
#
# $$E\,d^2 \approx \frac{D\,(D + 5)}{2n} .$$


# %% 08. The bias
def expected_bias(n: int, dimensions: int = 64) -> float:
    """The distance that chance alone puts between two sets of n."""
    return dimensions * (dimensions + 5) / (2 * n)


def measured_bias(n: int, repeats: int, dimensions: int = 64) -> float:
    """The mean distance between two sets of n draws from one standard Gaussian."""
    total = 0.0
    for _ in range(repeats):
        first = gather([torch.randn(n, dimensions)])
        second = gather([torch.randn(n, dimensions)])
        total += fid(first, second)
    return total / repeats


if __name__ == "__main__":
    run.section("Two sets from one 64-dimensional normal")
    counts = [50, 150, 500, 1500, 5000]
    measured = []
    for n in counts:
        # --steps repeats at the smallest n, and fewer at larger n: about as many draws in all.
        repeats = max(1, run.args.steps * counts[0] // n)
        bias = measured_bias(n, repeats)
        # The formula is an approximation, and one pair of sets scatters by about 3%.
        run.check(f"distance at n = {n}", bias, expected_bias(n), tolerance=expected_bias(n) / 4)
        measured.append(bias)
    run.show("bias", figures.bias(counts, measured, [expected_bias(n) for n in counts]))
    run.remark(
        "A perfect model scores 44 from 50 images and 0.44 from 5000. Compare equal counts only.",
        "Inception has 2048 features. Print expected_bias(50_000, 2048): is 50,000 images many?",
    )

# %% [markdown]
# ## A score without a bias: KID
#
# The kernel Inception distance, KID, fits no Gaussian. A *kernel* $\kappa$ says how alike two
# rows of features are: $\kappa(X, Y) = (X \cdot Y / D + 1)^3$. If two sets come from one law, rows
# are as alike between the sets as within them, and this is 0 on average:
#
# $$\operatorname{mean}_{i \ne j} \kappa(X_i, X_j) +
# \operatorname{mean}_{i \ne j} \kappa(Y_i, Y_j) -
# 2 \operatorname{mean}_{i, j} \kappa(X_i, Y_j).$$
#
# No row is paired with itself: it is far too like itself, and would bring a bias back.


# %% 09. KID
def kid(x: Tensor, y: Tensor) -> Tensor:
    """The estimate above, a scalar tensor, for feature rows x [N, D] and y [M, D]; N, M >= 2."""
    # BEGIN SOLUTION
    D = x.shape[1]
    k_xx = (x @ x.T / D + 1) ** 3  # [N, N] entry (i, j) is k(x_i, x_j)
    k_yy = (y @ y.T / D + 1) ** 3  # [M, M]
    k_xy = (x @ y.T / D + 1) ** 3  # [N, M]

    def mean_off_diagonal(k: Tensor) -> Tensor:
        pairs = len(k) * (len(k) - 1)  # how many have i != j
        return (k.sum() - k.trace()) / pairs

    return mean_off_diagonal(k_xx) + mean_off_diagonal(k_yy) - 2 * k_xy.mean()
    # END SOLUTION


if __name__ == "__main__":
    run.section("KID between two sets of 50, from the same normal")
    kids = torch.stack([kid(torch.randn(50, 64), torch.randn(50, 64)) for _ in range(100)])  # [100]
    run.report({"the first five of 100 tries": kids[:5]})
    # One try scatters by about 0.025, and so the mean of 100 by 0.0025. We allow six times that.
    run.check("their mean", kids.mean(), 0.0, tolerance=0.015)
    run.remark(
        "KID falls on both sides of 0 and averages out, where the Fréchet distance was 44.",
        "Add 0.5 to one of the two sets. Does KID see that they now differ?",
    )

# %% [markdown]
# ## Bad images, or missing ones?
#
# One number cannot tell a model that draws badly from one that leaves things out. Two can. Around
# each row of a set, draw the ball that just reaches its $k$-th nearest neighbour. Together the
# balls mark out where that set lives.
#
# - *Precision* is the share of generated rows inside the real balls: do the samples look real?
# - *Recall* is the share of real rows inside the generated balls: is everything real drawn?
#
# We try both on images with known faults. The course's own feature network, `edges`, stands in for
# Inception: three layers of fixed random filters, which need no download, and give $D = 195$
# features. The images are the course's synthetic drawings, in ten classes of equal size.


# %% 10. Precision and recall
def share_covered(queries: Tensor, support: Tensor, k: int = 3) -> Tensor:
    """The share of the rows of `queries` [N, D] that lie in, or on, some ball of `support` [M, D].

    A row's ball reaches its k-th nearest other row of `support`, by Euclidean distance; k < M.
    A second copy of a row counts as another row. The share is a scalar tensor.
    """
    # BEGIN SOLUTION
    within_support = torch.cdist(support, support)  # [M, M] the distance between every two rows
    nearest = within_support.topk(k + 1, largest=False).values  # each row's nearest is itself
    radii = nearest[:, -1]  # [M]
    in_ball = torch.cdist(queries, support) <= radii  # [N, M] whether query i is in ball j
    covered = in_ball.any(dim=1)  # [N]
    return covered.double().mean()
    # END SOLUTION


if __name__ == "__main__":
    run.section("Two faults, on synthetic drawings")
    embed = feature_network().embed  # from images [B, C, H, W] to features [B, D]
    real_images = toy_images(2000, seed=1)  # [2000, 1, 28, 28]
    real_rows = embed(real_images).double()  # [2000, D]
    real = gather([real_rows])

    # More drawings from the same law, to play a model's samples, and their classes: 200 of each.
    drawings, classes = toy_dataset(2000, seed=2)  # [2000, 1, 28, 28] and [2000]
    good = drawings[:1000]
    faults = {
        "none": good,
        "noisy": good + 0.1 * torch.randn_like(good),
        "half the classes": drawings[classes < 5],  # 1000 again
    }
    run.report({"fault": ["fid", "precision", "recall"]})
    for name, images in faults.items():
        rows = embed(images).double()  # [1000, D]
        precision = share_covered(rows, support=real_rows[:1000])  # equal counts, like for like
        recall = share_covered(real_rows[:1000], support=rows)
        run.report({name: [fid(gather([rows]), real), precision, recall]})
    run.remark(
        "Both faults raise FID. Noise lowers both shares; missing classes lower only the recall.",
        'Add the fault "upside down": good.flip(2). Which of the scores mind it?',
    )

# %% [markdown]
# ## The floor
#
# Because of the bias, even a perfect model scores above 0. To learn what it would score, set aside
# as many real images as the model drew, and score those against the other real ones. That is the
# *floor*. The later scripts of this lecture measure their models with this yardstick.


# %% 11. A yardstick
def distance_to(real: Tensor) -> Callable[[Tensor], float]:
    """A function that gives the FID of any images from these `real` ones, with `edges`."""
    embed = feature_network().embed
    reference = gather(embed(batch) for batch in real.split(1000))  # once, for all later calls

    def distance(images: Tensor) -> float:
        return fid(gather([embed(images)]), reference)

    return distance


def yardstick(images: Tensor, n: int) -> tuple[Tensor, Callable[[Tensor], float]]:
    """Set n of these real images aside, for the floor. Return them, and the FID to the others."""
    n = min(n, len(images) // 2)  # leave at least half to compare with
    set_aside = images[:n]
    others = images[n:]
    return set_aside, distance_to(others[-2000:])  # more would take longer, and change little


if __name__ == "__main__":
    run.section("Real drawings, against other real drawings")
    set_aside, distance = yardstick(real_images[:300], n=100)
    for images in (set_aside, set_aside[:20]):
        run.report({f"floor for {len(images)} images": distance(images)})
    run.remark(
        "These images have no fault at all. Their scores come from their small number alone.",
        "Give the yardstick all the real_images, and n=1000. How far does the floor fall?",
    )

# %% [markdown]
# ## Scoring a model
#
# Now all of it, for Lecture 4's model against its training data, or for whatever `--generated` and
# `--real` name: folders, arrays or files of statistics. A score means little without its floor,
# its counts and its network, so we report those with it.
# `--checkpoint` may also name a generator that a later script of this lecture has saved.
#
# The statistics of both sets are saved. Give such a file as `--real` next time, to spare the work.


# %% 12. The whole report
def score(generated: Statistics, real: Statistics) -> dict[str, Any]:
    """Every score that two sets allow. Other tools' files keep no rows, and allow only FID."""
    report: dict[str, Any] = {"fid": fid(generated, real), "floor": None}

    # As many real images as were generated, but at most half of them, and no more than the rows
    # that were kept. None if the real set kept no rows, or has fewer than four images.
    n = count_for_floor(generated, real)
    if n is not None:
        set_aside, others = real.split(n)  # two `Statistics`: of the first n rows, and of the rest
        report["floor"] = fid(set_aside, others)
        report["counts of the floor"] = [set_aside.count, others.count]
    report.update(network_and_counts(generated, real))

    rows = equal_rows(generated, real)  # equally many from each set, or None if a set kept none
    if rows is not None:
        x, y = rows  # [N, D] each: generated, and real
        report["kid"] = kid(x, y)
        if len(x) > 3:  # a ball reaches to the third neighbour
            report["precision"] = share_covered(x, support=y)
            report["recall"] = share_covered(y, support=x)
    return report


if __name__ == "__main__":
    run.section("The score")
    # The `Statistics` of the two sets. `shared_model` fetches Lecture 4's model, if it is needed.
    generated, real = both_sides(run, load_model=shared_model, gather=gather)
    run.report(score(generated, real))
    run.remark(
        "Read the FID against its floor, not against 0. Both move by chance, so a small gap need "
        "not be the model's fault. KID's size depends on the features: compare it only with that "
        "of another model, by the same network.",
        "Run with --samples 200. The model is no worse; what happens to the FID and its floor?",
    )
    run.finish()
