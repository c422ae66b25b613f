"""The baseline for `finite_width.py`: the 1/width recursions of a tanh MLP, without nnft.

Each layer takes one adaptive `scipy.integrate.cubature` call for all the integrals of two inputs,
and one for those of four. Integrands are vectorised, and every distinct one is evaluated once.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement, product

import numpy as np
from scipy.integrate import cubature

REACH = 5.5
TENSORS = ("V", "A", "B", "D", "F", "kernel_shift", "ntk_shift")


def derivatives(z: np.ndarray) -> np.ndarray:
    """tanh and its first five derivatives."""
    t = np.tanh(z)
    s, q = 1 - t * t, t * t
    higher = 6 * q - 2, t * (16 - 24 * q), 16 - 120 * q * s
    return np.array([t, s, -2 * t * s, *(s * factor for factor in higher)])


def average(function: Callable, dimensions: int, tolerance: float, rule: str) -> np.ndarray:
    """The mean over standard normal u of an even function, from the half space u₀ > 0."""

    def integrand(u: np.ndarray) -> np.ndarray:
        density = 2 * np.exp(-(u * u).sum(1) / 2) / (2 * np.pi) ** (dimensions / 2)
        return (function(u.T) * density).T

    low, high = [0, *[-REACH] * (dimensions - 1)], [REACH] * dimensions
    return cubature(integrand, low, high, rule=rule, rtol=0, atol=tolerance).estimate.T


def pair_table(kernel: np.ndarray, tolerance: float) -> np.ndarray:
    """[i, j, a, b] = ⟨φ⁽ⁱ⁾(za) φ⁽ʲ⁾(zb)⟩ for even i + j up to 6."""
    a, b = np.triu_indices(len(kernel))
    i, j = np.array([(i, j) for i, j in np.ndindex(6, 6) if (i + j) in (0, 2, 4, 6)]).T
    std = np.sqrt(kernel[a, a])
    along = kernel[a, b] / std
    across = np.sqrt(np.maximum(kernel[b, b] - along**2, 0))
    size = 3.0 ** np.maximum(i + j - 2, 0)[:, None]  # high derivatives are large, and matter less

    def products(u: np.ndarray) -> np.ndarray:
        left = derivatives(np.outer(std, u[0]))
        right = derivatives(np.outer(along, u[0]) + np.outer(across, u[1]))
        return left[i] * right[j] / size[..., None]

    table = np.zeros((6, 6, *kernel.shape))
    means = average(products, 2, tolerance, "gk21") * size
    table[i[:, None], j[:, None], a, b] = table[j[:, None], i[:, None], b, a] = means
    return table


def quartet_tables(kernel: np.ndarray, tolerance: float, rule: str) -> np.ndarray:
    """⟨φφφφ⟩, ⟨φφφ′φ′⟩ and ⟨φ′φ′φ′φ′⟩, each of shape (P, P, P, P)."""
    points = len(kernel)
    eigenvalues, vectors = np.linalg.eigh(kernel)
    root = (vectors * np.sqrt(np.maximum(eigenvalues, 0)))[:, ::-1]
    wanted = [
        key
        for key in combinations_with_replacement(range(2 * points), 4)
        if sum(index >= points for index in key) % 2 == 0
    ]
    a, b, c, d = np.transpose(wanted)

    def products(u: np.ndarray) -> np.ndarray:
        t = np.tanh(root @ u)
        both = np.vstack([t, 1 - t * t])
        return both[a] * both[b] * both[c] * both[d]

    means = dict(zip(wanted, average(products, points, tolerance, rule), strict=True))
    shifts = points * np.array([(0, 0, 0, 0), (0, 0, 1, 1), (1, 1, 1, 1)])
    keys = product(shifts, np.ndindex((points,) * 4))
    values = [means[tuple(sorted(shift + key))] for shift, key in keys]
    return np.reshape(values, (3, *[points] * 4))


def corrections(
    x: np.ndarray, widths: list[int], sigma_w: float, sigma_b: float, tolerance: float, rule: str
) -> dict[str, np.ndarray]:
    weight, eye, e = sigma_w**2, np.eye(len(x)), np.einsum
    kernel = ntk = sigma_b**2 + weight * x @ x.T / x.shape[1]
    v, a, b, d, f = np.zeros((5, *[len(x)] * 4))
    shift, delta = np.zeros((2, len(x), len(x)))
    # [k, a, b, e, f] picks Kab, Kaa/2 or Kbb/2, for k = 0, 1 or 2, out of a symmetric Kef.
    picks = np.zeros((3, *v.shape))
    picks[0] = (e("ae,bf->abef", eye, eye) + e("af,be->abef", eye, eye)) / 2
    picks[1] = e("ae,af->aef", eye, eye)[:, None] / 2
    picks[2] = e("be,bf->bef", eye, eye)[None] / 2
    orders = np.array([(1, 1), (2, 0), (0, 2)])
    twice = orders[:, None] + orders
    for n in widths:
        table = weight * pair_table(kernel, tolerance / 10)
        values, mixed, slopes = weight**2 * quartet_tables(kernel, tolerance, rule)
        mean, chi = table[0, 0], table[1, 1]
        j, j_chi = (e("kab,kabef->abef", table[*(orders + s).T], picks) for s in (0, 1))
        block = e("kabef,efgh,labgh->klab", picks, v, picks)
        bend, bend_chi = (
            (table[*np.moveaxis(twice + s, -1, 0)] * block).sum((0, 1)) / 2 for s in (0, 1)
        )
        r, omega = j + ntk[..., None, None] * j_chi, mean + ntk * chi
        m = e("ac,ae->ace", chi, eye) + e("ac,ce->ace", table[0, 2], eye)
        mixed, slopes = mixed * ntk, slopes * np.multiply.outer(ntk, ntk)

        delta = chi * delta + np.tensordot(r, shift) + bend + ntk * bend_chi
        delta += e("abef,efab->ab", j_chi, d + 2 * f)
        shift = np.tensordot(j, shift) + bend
        through = np.tensordot(r, d) * chi
        rv = np.tensordot(v, r, ((2, 3), (2, 3)))
        a = np.multiply.outer(chi, chi) * a + through + through.transpose(2, 3, 0, 1)
        noise = values + mixed + mixed.transpose(2, 3, 0, 1) + slopes
        a += np.tensordot(r, rv) + (noise - np.multiply.outer(omega, omega)) / n
        b = e("ac,bd,abcd->abcd", chi, chi, b) + slopes / n
        d = np.tensordot(j, d) * chi + np.tensordot(j, rv)
        d += (values + mixed - np.multiply.outer(mean, omega)) / n
        f = e("ace,bdf,efcd->abcd", m, m, f) + mixed / n
        v = np.tensordot(j, np.tensordot(v, j, ((2, 3), (2, 3))))
        v += (values - np.multiply.outer(mean, mean)) / n
        kernel, ntk = sigma_b**2 + mean, sigma_b**2 + omega
    return dict(zip(TENSORS, (v, a, b, d, f, shift, delta), strict=True))
