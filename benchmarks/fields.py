"""The field theories beside their baselines, in one run.

Usage: python benchmarks/fields.py [grid] [phi4] [scaling] [transition]
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft

import nnft
from nnft import fields, sampling

PHI4_SIZE = 64
PHI4_POINTS = {"symmetric": (-0.5, 6.0), "near critical": (-1.2, 6.0), "ordered": (-4.45, 24.0)}
BASELINE_CHAINS = 4


def timed(job: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds on the clock and the CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = job()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def grid() -> None:
    print("A cos-net of 4,096 neurons on a 256² grid, per network")
    net, spacing = fields.FreeScalar(dim=2, mass=1.0, cutoff=10.0, width=4096), 0.05
    points = spacing * np.indices((256, 256)).reshape(2, -1).T
    rows = np.random.default_rng(0).choice(len(points), 2000, replace=False)

    @jax.jit
    def direct(k: jax.Array, phases: jax.Array, weights: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.map(lambda row: jnp.cos(row @ k + phases) @ weights[0], x, batch_size=64)

    for dtype, tolerance in ("float64", 1e-7), ("float32", 1e-5):
        with jax.enable_x64():
            neurons = net.neurons(net.init(jax.random.key(0), dtype))
            compiled = direct.lower(*neurons, points.astype(dtype)).compile()
            slow = min(
                timed(lambda c=compiled, n=neurons, d=dtype: np.asarray(c(*n, points.astype(d))))[1]
                for _ in range(2)
            )

        def ours(samples: int, dtype: str = dtype, tolerance: float = tolerance) -> np.ndarray:
            return net.on_grid(256, spacing, samples, tolerance=tolerance, dtype=dtype)

        exact = nnft.sample(net, points[rows], 1)[0]
        error = np.abs(ours(1)[0].ravel()[rows] - exact).max()
        one = min(timed(lambda: ours(1))[1] for _ in range(10))
        many = min(timed(lambda: ours(100))[1] for _ in range(2)) / 100
        print(
            f"  {dtype}: direct under jit {1e3 * slow:,.0f} ms; nnft {1e3 * one:.1f} ms alone "
            f"({slow / one:,.0f}×), {1e3 * many:.1f} ms among 100 ({slow / many:,.0f}×); "
            f"largest error {error:.1e}"
        )


def numpy_hmc(
    phi: np.ndarray, mass2: float, coupling: float, tuning: tuple[float, int, float], count: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The baseline, without nnft: Fourier-accelerated HMC with the free motion solved exactly.

    It uses SciPy's FFT, which is faster than NumPy's, on a batch of chains that fits the cache.
    """
    mu2, steps, angle = tuning
    rng, size = np.random.default_rng(count), phi.shape[-1]
    k = 4 * np.sin(np.pi * np.arange(size) / size) ** 2
    inverse = k[:, None] + k[: size // 2 + 1] + mu2
    weight = inverse * np.r_[1, np.full(size // 2 - 1, 2), 1] / (2 * size**2)
    root = inverse**-0.5

    def energy(phi: np.ndarray, q: np.ndarray, v: np.ndarray) -> np.ndarray:
        square = phi * phi
        free = (q.real**2 + q.imag**2 + v.real**2 + v.imag**2) * weight
        return free.sum((1, 2)) + (square * ((mass2 - mu2) / 2 + coupling / 24 * square)).sum(
            (1, 2)
        )

    def force(phi: np.ndarray) -> np.ndarray:
        work = phi * phi
        work *= -coupling / 6
        work += mu2 - mass2
        work *= phi
        return fft.rfft2(work, overwrite_x=True)

    q, f = fft.rfft2(phi), force(phi)
    records = np.empty((3, len(phi), count))
    for step in range(count):
        h = angle * rng.uniform(0.6, 1.2) / steps
        cos, sin, kick = np.cos(h), np.sin(h), h / inverse
        v = fft.rfft2(rng.standard_normal(phi.shape)) * root
        before, new_q = energy(phi, q, v), q
        v += kick / 2 * f
        for left in range(steps, 0, -1):
            moved = cos * new_q
            moved += sin * v
            v *= cos
            v -= sin * new_q
            new_q, new_phi = moved, fft.irfft2(moved)
            new_f = force(new_phi)
            v += (kick if left > 1 else kick / 2) * new_f
        keep = before - energy(new_phi, new_q, v) > np.log(rng.random(len(phi)))
        phi[keep], q[keep], f[keep] = new_phi[keep], new_q[keep], new_f[keep]
        records[:, :, step] = (
            np.einsum("cij,cij->c", phi, phi) / size**2,
            q[:, 0, 0].real ** 2 / size**2,
            keep,
        )
    return phi, dict(zip(("phi2", "chi", "accepted"), records, strict=True))


def effective(history: dict[str, np.ndarray]) -> np.ndarray:
    return np.array([sampling.chain_mean(history[n]).effective_samples for n in ("phi2", "chi")])


def search(phi: np.ndarray, mass2: float, coupling: float, curvature: float) -> None:
    """The scan behind TUNINGS: `python benchmarks/fields.py phi4 --search`."""
    for scale, per_angle, angle in itertools.product((0.5, 1), (3, 4.5, 6.5), (1.6, 2.4, 3.6)):
        tuning = round(scale * curvature, 2), round(per_angle * angle), angle
        with np.errstate(all="ignore"):
            (_, history), _, cpu = timed(
                lambda t=tuning: numpy_hmc(phi.copy(), mass2, coupling, t, 600)
            )
        print(f"    {tuning}: accepts {history['accepted'].mean():.2f}, {effective(history) / cpu}")


def phi4() -> None:
    print(f"φ⁴ at L = {PHI4_SIZE}: effective samples of φ² and χ per second, after the warm-up")
    for name, (mass2, coupling) in PHI4_POINTS.items():
        model = fields.LatticePhi4((PHI4_SIZE,) * 2, mass2, coupling)
        pilot = model.run(seed=1)
        start = pilot.configurations["phi"][:BASELINE_CHAINS, -1]
        print(f"  {name}, m² = {mass2}, λ = {coupling}: {pilot.details}")
        if "--search" in sys.argv:
            search(start, mass2, coupling, pilot.details["curvature"])
