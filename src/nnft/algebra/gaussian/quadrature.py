"""Gaussian averages of functions with kinks or sharp features.

Gauss–Hermite rules converge slowly for both. Here each standard normal variable is integrated by
Gauss–Legendre panels that end at the kinks and crowd towards the features.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

_TABLE_SIZE = 384  # of the table that stands for the innermost integral
_LONGEST_WHOLE_PANEL = 8  # in lengths over which the function bends
legendre_rule = cache(np.polynomial.legendre.leggauss)


class Landmarks(NamedTuple):
    """Where a function of one variable is hard to integrate."""

    points: tuple[float, ...] = (0.0,)
    """Its kinks, and the centres of its smooth features."""
    scale: float = 1.0
    """The length over which it bends near those points; infinite if it is straight."""
    smooth: bool = True
    continuous: bool = True
    resolution: int = 1
    """A multiplier on the number of nodes."""

    @property
    def needs_split_panels(self) -> bool:
        """Whether a panel between two points may hide a narrow bend at each of its ends."""
        widest = np.diff(sorted(self.points)).max(initial=0)
        narrow = self.smooth or self.scale < 1 or widest > _LONGEST_WHOLE_PANEL * self.scale
        return len(self.points) > 1 and bool(narrow)


def legendre_panels(edges: Array, nodes: int) -> tuple[Array, Array]:
    """Gauss–Legendre nodes and weights, shape (…, nodes), between edges of shape (…, 2)."""
    x, w = (jnp.asarray(a, edges.dtype) for a in legendre_rule(nodes))
    half = (edges[..., 1:] - edges[..., :1]) / 2
    return edges[..., :1] + half * (1 + x), half * w


def normal_density(u: Array) -> Array:
    return jnp.exp(-u * u / 2) / math.sqrt(2 * math.pi)


def line_rule(
    centres: Float[Array, "*batch features"],
    widths: Float[Array, "*batch features"],
    nodes: int,
    limit: float,
    *,
    centred: bool = False,
    halved: bool = False,
) -> tuple[Array, Array]:
    """Nodes and weights, shape (*batch, Q), for a standard normal variable within ±limit.

    Panels end at zero and at each centre. Each is uniform in asinh((u − centre)/width) for the
    feature nearest to it. `centred` promises that all centres are zero, which saves panels.
    `halved` splits each panel, so that its two ends can crowd towards different features.
    """
    centres = jnp.clip(centres, -2 * limit, 2 * limit)
    widths = lax.stop_gradient(jnp.minimum(widths, 1e2))
    if centred:
        edges = jnp.array([[-limit, 0], [0, limit]], centres.dtype)
        centre, width = jnp.zeros((), centres.dtype), widths.min(-1)[..., None, None]
    else:
        edges, centre, width = _panels(centres, widths, limit, halved)
    t, weights = legendre_panels(jnp.arcsinh((edges - centre) / width), nodes)
    rising = jnp.exp(t) / 2
    falling = 0.25 / rising
    u = centre + width * (rising - falling)
    weights = weights * width * (rising + falling) * normal_density(u)
    return u.reshape(*u.shape[:-2], -1), weights.reshape(*u.shape[:-2], -1)


def landmark_rule(
    marks: Landmarks, slopes: Float[Array, "*batch functions"], nodes: int, limit: float
) -> tuple[Array, Array]:
    """`line_rule` for a product of f(slope·u) over the last axis, where f has these landmarks."""
    slopes = jnp.where(jnp.abs(slopes) <= 1e-9, 1e-9, slopes)[..., None]
    centres = jnp.asarray(marks.points, slopes.dtype) / slopes
    widths = jnp.broadcast_to(jnp.maximum(marks.scale / jnp.abs(slopes), 1e-7), centres.shape)
    shape = (*centres.shape[:-2], math.prod(centres.shape[-2:]))
    return line_rule(
        centres.reshape(shape),
        widths.reshape(shape),
        nodes * marks.resolution,
        limit,
        centred=marks.points == (0.0,),
        halved=marks.needs_split_panels,
    )


def _panels(
    centres: Array, widths: Array, limit: float, halved: bool
) -> tuple[Array, Array, Array]:
    """Each panel's two edges, and the centre and width of the feature that it crowds towards."""
    inner, zero = jnp.clip(centres, -limit, limit), jnp.zeros_like(centres[..., :1])
    # The edge at zero moves with a kink beside it, so that no derivative opens a panel on the kink.
    beside = jnp.abs(inner) <= jnp.minimum(jnp.abs(inner).min(-1, keepdims=True), 1e-3)
    motion = jnp.where(beside, inner - lax.stop_gradient(inner), 0)
    middle = motion.sum(-1, keepdims=True) / jnp.maximum(beside.sum(-1, keepdims=True), 1)
    if centres.shape[-1] == 1:  # the usual case compiles much faster without the sort and search
        lower, upper = jnp.where(inner < 0, inner, middle), jnp.where(inner < 0, middle, inner)
        ends = jnp.concatenate([zero - limit, lower, upper, zero + limit], -1)
    else:
        ends = jnp.sort(jnp.concatenate([zero - limit, middle, inner, zero + limit], -1), axis=-1)
    if halved:
        ends = jnp.repeat(ends, 2, axis=-1)
        ends = (ends[..., 1:] + ends[..., :-1]) / 2
    edges = jnp.stack([ends[..., :-1], ends[..., 1:]], -1)
    # The nodes move with a kink. Sliding it past them would divide their error by its width.
    centres, widths = centres[..., None, :], widths[..., None, :]
    if centres.shape[-1] > 1:
        gap = jnp.maximum(0, jnp.maximum(edges[..., :1] - centres, centres - edges[..., 1:]))
        nearest = jnp.argmin(gap + widths, axis=-1, keepdims=True)
        centres, widths = (jnp.take_along_axis(a + 0 * gap, nearest, -1) for a in (centres, widths))
    return edges, centres, widths


def gaussian_product(
    factors: Sequence[Callable[[Array], Array]], root: Float[Array, "m m"], marks: Landmarks
) -> Array:
    """⟨Π fᵢ(zᵢ)⟩ over the factors f, for z = root·u, with u standard normal.

    `root` is lower triangular, and the variables u are integrated in turn. A factor may return
    extra leading axes, which the result keeps.
    In three and four dimensions the last integral is read from a table.
    """
    size = len(factors)
    tabulate = size > 2
    means = [jnp.zeros(1, root.dtype)] * size
    product = jnp.ones(1, root.dtype)
    for level in range(size - 1 if tabulate else size):
        u, weights = _level_rule(means[level:], root[level:, level:], marks, level, tabulate)
        means[level:] = [
            (means[i][:, None] + root[i, level] * u).ravel() for i in range(level, size)
        ]
        product = (product[..., None] * weights).reshape(*product.shape[:-1], -1)
        product = product * factors[level](means[level])
    if tabulate:
        product = product * _smoothed(factors[-1], means[-1], root[-1], marks)
    return product.sum(-1)


def _level_rule(
    means: Sequence[Array], root: Array, marks: Landmarks, level: int, coarse: bool
) -> tuple[Array, Array]:
    """The rule for one variable, given the means and the root of the components still open.

    A `coarse` rule has fewer nodes, for three and four dimensions.
    """
    slopes = root[:, 0]
    slopes = jnp.where(jnp.abs(slopes) > jnp.finfo(root.dtype).tiny ** 0.5, slopes, jnp.inf)
    blur = jnp.linalg.norm(lax.stop_gradient(root[:, 1:]), axis=1)
    if marks.smooth or (coarse and marks.continuous):
        lengths = jnp.hypot(marks.scale, blur)
    else:
        # The later variables round a kink off over the length `blur`.
        lengths = jnp.where(blur > 0, jnp.minimum(marks.scale, blur), marks.scale)
    finest = 1e-5 if coarse else 1e-7
    widths = jnp.maximum(
        lengths / jnp.abs(root[:, 0]), 0.03 if coarse and marks.continuous else finest
    )
    points = jnp.asarray(marks.points, root.dtype)
    centres = (points - jnp.stack(list(means), -1)[..., None]) / slopes[:, None]
    if level == 0 and not (marks.smooth or coarse) and any(marks.points):
        centres = _off_the_kinks(centres, blur / jnp.abs(slopes))
    centres = centres.reshape(len(centres), -1)
    if marks.smooth:  # only the edge of a kink contributes to a derivative by moving
        centres = lax.stop_gradient(centres)
    widths = jnp.broadcast_to(jnp.repeat(widths, len(points)), centres.shape)
    centred = level == 0 and marks.points == (0.0,)
    nodes, limit, halved = 40, 7.0 if coarse else 8.5, marks.needs_split_panels
    if coarse and halved:
        nodes = 12 if marks.continuous else 16
    elif coarse:
        nodes = (24 if centred else 16) * (1 if marks.continuous else 2)
    elif not halved and len(points) > 1 and len(means) > 1:
        # Between nearly parallel inputs, the next variable leaves every kink a narrow bend.
        nodes, halved = 28, True
    return line_rule(
        centres, widths, nodes * marks.resolution, limit, centred=centred, halved=halved
    )


def _off_the_kinks(
    centres: Float[Array, "nodes variables points"], blur: Float[Array, " variables"]
) -> Array:
    """Move a later variable's centre off a kink of the first, by a small part of its `blur`.

    A panel of no width between them would lie on the kink, and a derivative, which widens that
    panel, would read the integrand on the wrong side. Centres at zero never move.
    """
    step = lax.stop_gradient(jnp.minimum(blur, 1))[:, None] / 256
    tied = (jnp.abs(centres[..., None] - centres[:, :1, None]) < step[..., None] / 2).any(-1)
    return centres + jnp.where(tied.at[:, 0].set(False) & (centres != 0), step, 0)


def _smoothed(
    factor: Callable[[Array], Array], means: Array, row: Array, marks: Landmarks
) -> Array:
    """⟨factor(mean + s·u)⟩ at many means, by cubic interpolation. `row` ends with s."""
    spread, total = row[-1], jnp.linalg.norm(row)
    bend = jnp.hypot(marks.scale, spread) if marks.smooth else spread
    bend = (
        jnp.clip(bend, (1e-3 if marks.continuous else 1e-6) * total, total)
        + jnp.finfo(row.dtype).tiny
    )
    size = _TABLE_SIZE * marks.resolution * (1 if marks.continuous else 2)
    reach = jnp.arcsinh(9 * total / bend + 1)
    grid = bend * jnp.sinh(jnp.linspace(-1, 1, size, dtype=row.dtype) * reach)
    u, weights = _level_rule([grid], spread.reshape(1, 1), marks, 1, coarse=False)
    table = (weights * factor(grid[:, None] + spread * u)).sum(-1)

    place = jnp.clip((jnp.arcsinh(means / bend) / reach + 1) * (size - 1) / 2, 0, size - 1)
    cell = jnp.clip(place.astype(jnp.int32), 1, size - 3)
    t = place - cell
    # Lagrange's cubic through the points at t = −1, 0, 1 and 2
    below, left, right, above = (table[..., cell + shift] for shift in (-1, 0, 1, 2))
    cubic = (t * (t - 1) * (above * (t + 1) - below * (t - 2))) / 6
    cubic += (t + 1) * (t - 2) * (left * (t - 1) - right * t) / 2
    return jnp.where(spread > 0, cubic, factor(means))
