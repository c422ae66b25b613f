"""Explicit networks in NumPy, which share no code with nnft."""

import numpy as np
from scipy.special import erf

ACTIVATIONS = {
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "tanh": lambda z: (t := np.tanh(z), 1 - t * t),
    "erf": lambda z: (erf(z), 2 / np.sqrt(np.pi) * np.exp(-z * z)),
}


def weights(rng, kind, shape):
    if kind == "rademacher":
        return rng.integers(2, size=shape, dtype=np.int8) * 2.0 - 1
    normal = rng.standard_normal(shape)
    if kind == "gaussian":
        return normal
    tall = normal if shape[1] >= shape[2] else normal.mT
    q, r = np.linalg.qr(tall)
    q *= np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None] * np.sqrt(tall.shape[1])
    return q if shape[1] >= shape[2] else q.mT


def mlp(x, widths, activation, sigma_w, sigma_b, count, seed, kinds=None):
    """G, the two outputs z[network, a, i], and their NTK Θ[network, a, i, b, j]."""
    rng, h, kept = np.random.default_rng(seed), np.broadcast_to(x, (count, *x.shape)), []
    sizes = [*widths, 2]
    for width, kind in zip(sizes, kinds or ["gaussian"] * len(sizes), strict=True):
        kernel = sigma_b**2 + sigma_w**2 * h @ h.mT / h.shape[-1]
        w = sigma_w / np.sqrt(h.shape[-1]) * weights(rng, kind, (count, width, h.shape[-1]))
        z = h @ w.mT + sigma_b * rng.standard_normal((count, 1, width))
        h, slope = ACTIVATIONS[activation](z)
        kept.append((kernel, w, slope))
    ntk, gradient = 0, np.tile(np.eye(2), (count, len(x), 1))
    for layer in reversed(range(len(kept))):
        overlaps = (gradient @ gradient.mT).reshape(count, len(x), 2, len(x), 2)
        ntk += overlaps * kept[layer][0][:, :, None, :, None]
        if layer:
            gradient = gradient @ kept[layer][1] * np.repeat(kept[layer - 1][2], 2, axis=1)
    return kernel, z, ntk


def tensors(kernel, z, ntk, entries):
    """For each network, numbers whose means are the tensors at these entries."""
    a, b, c, d = np.transpose(entries)
    own = (ntk[:, :, 0, :, 0] + ntk[:, :, 1, :, 1]) / 2
    g, theta = kernel - kernel.mean(0), ntk - ntk.mean(0)
    return {
        "kernel": kernel[:, a, b],
        "ntk": own[:, a, b],
        "V": g[:, a, b] * g[:, c, d],
        "A": theta[:, a, 0, b, 0] * theta[:, c, 1, d, 1],
        "B": ntk[:, a, 0, b, 1] * ntk[:, c, 0, d, 1],
        "D": g[:, a, b] * (own - own.mean(0))[:, c, d],
        "F": z[:, a, 0] * z[:, b, 1] * ntk[:, c, 0, d, 1],
    }
