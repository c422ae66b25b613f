"""The field theories beside their baselines, in one run.

Usage: python benchmarks/fields.py [grid] [phi4] [peer] [scaling] [transition]
"""

import itertools
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft

import nnft
from nnft import fields, sampling
from nnft.errors import ConvergenceWarning

PHI4_SIZE = 64
# m², λ, the baseline's best (μ², steps, angle) from `search`, and the steps of each chain.
PHI4_POINTS = {
    "symmetric": (-0.5, 6.0, (0.38, 6, 1.7), 2000),
    "near critical": (-1.2, 6.0, (0.1, 13, 3.6), 2000),
    "ordered": (-4.45, 24.0, (1.26, 12, 1.7), 2000),
}
SIZES = (16, 32, 64, 128)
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

    with jax.enable_x64():
        neurons = net.neurons(net.init(jax.random.key(0), "float64"))
        slow = min(timed(lambda: np.asarray(direct(*neurons, points)))[1] for _ in range(2))
    error = np.abs(
        net.on_grid(256, spacing).ravel()[rows] - nnft.sample(net, points[rows], 1)
    ).max()
    one = min(timed(lambda: net.on_grid(256, spacing))[1] for _ in range(10))
    many = min(timed(lambda: net.on_grid(256, spacing, 100))[1] for _ in range(2)) / 100
    print(
        f"  direct under jit {1e3 * slow:,.0f} ms; nnft {1e3 * one:.1f} ms alone "
        f"({slow / one:,.0f}×), {1e3 * many:.1f} ms among 100 ({slow / many:,.0f}×); largest error "
        f"{error:.1e}"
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


def search(phi: np.ndarray, mass2: float, coupling: float, mu2: float) -> None:
    """The scan behind the baseline's tunings: `python benchmarks/fields.py phi4 --search`."""
    masses = (0.5 * mu2, mu2, 2 * mu2) if mu2 > 0.1 else (0.03, 0.1, 0.3)
    for mass, per_angle, angle in itertools.product(masses, (3.5, 5, 7), (1.7, 2.4, 3.6)):
        tuning = round(mass, 2), round(per_angle * angle), angle
        with np.errstate(all="ignore"):
            (_, history), _, cpu = timed(
                partial(numpy_hmc, phi.copy(), mass2, coupling, tuning, 600)
            )
        print(
            f"    {tuning}: accepts {history['accepted'].mean():.2f}, {effective(history) // cpu}"
        )


def phi4() -> None:
    print(f"φ⁴ at L = {PHI4_SIZE}: effective samples per second, of the slower of φ² and χ")
    print("  nnft's time includes its warm-up and tuning. The baseline starts in equilibrium.")
    for name, (mass2, coupling, tuning, steps) in PHI4_POINTS.items():
        model = fields.LatticePhi4((PHI4_SIZE,) * 2, mass2, coupling)
        pilot = model.run(seed=1)  # which also compiles
        start = pilot.configurations["phi"][:BASELINE_CHAINS, -1]
        if "--search" in sys.argv:
            search(start, mass2, coupling, pilot.details["shift"] + 1)
            continue
        (_, history), wall, cpu = timed(partial(numpy_hmc, start, mass2, coupling, tuning, steps))
        run, our_wall, our_cpu = timed(partial(model.run, steps))
        theirs, ours = effective(history).min(), effective(run.history).min()
        print(
            f"  {name} (m² = {mass2}, λ = {coupling}): NumPy {theirs / wall:,.0f}, nnft "
            f"{ours / our_wall:,.0f}: {ours / our_wall / (theirs / wall):.1f}×, or "
            f"{ours / our_cpu / (theirs / cpu):.1f}× per CPU second; ⟨φ²⟩ = "
            f"{sampling.chain_mean(history['phi2'])} and {run.phi2}"
        )


def peer() -> None:
    """BlackJAX's HMC on the same whitened modes. Its integrators do not solve the free motion."""
    import blackjax
    from blackjax.mcmc import integrators

    mass2, coupling, (mu2, _, _), _ = PHI4_POINTS["symmetric"]
    model, count = fields.LatticePhi4((PHI4_SIZE,) * 2, mass2, coupling), 500
    start = model.run(seed=1).configurations["phi"][:BASELINE_CHAINS, -1]
    k = 4 * np.sin(np.pi * np.arange(PHI4_SIZE) / PHI4_SIZE) ** 2
    root = (k[:, None] + k[: PHI4_SIZE // 2 + 1] + mu2) ** -0.5

    def field(theta: jax.Array) -> jax.Array:
        return jnp.fft.irfft2(jnp.fft.rfft2(theta) * root)

    def log_density(theta: jax.Array) -> jax.Array:
        square = field(theta) ** 2
        return -jnp.sum(theta**2 / 2 + square * ((mass2 - mu2) / 2 + coupling / 24 * square))

    @partial(jax.jit, static_argnums=0)
    def sample(integrator: Any, steps: int, thetas: jax.Array) -> dict[str, jax.Array]:
        hmc = blackjax.hmc(
            lambda flat: log_density(flat.reshape(start.shape[1:])),
            1.6 / steps,
            jnp.ones(PHI4_SIZE**2),
            steps,
            integrator=integrator,
        )

        def step(state: Any, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
            state = hmc.step(key, state)[0]
            phi = field(state.position.reshape(start.shape[1:]))
            return state, {"phi2": jnp.mean(phi**2), "chi": jnp.mean(phi) ** 2}

        keys = jax.random.split(jax.random.key(0), (len(thetas), count))
        return jax.vmap(lambda t, own: jax.lax.scan(step, hmc.init(t), own)[1])(thetas, keys)

    print("φ⁴ at L = 64, symmetric: effective samples per CPU second")
    thetas, rates = fft.irfft2(fft.rfft2(start) / root).reshape(len(start), -1), {}
    for name, options in {"velocity_verlet": (7, 10, 14), "mclachlan": (2, 3, 4)}.items():
        with jax.enable_x64():
            run = sample.lower(getattr(integrators, name), options[0], thetas).compile()
            for steps in options:
                history, _, cpu = timed(lambda: jax.device_get(run(steps, thetas)))  # noqa: B023
                rates[f"{name}, {steps} steps"] = effective(history).min() / cpu
    run, _, cpu = timed(partial(model.run, 2000))
    ours, best = effective(run.history).min() / cpu, max(rates, key=rates.__getitem__)
    print(f"  BlackJAX {rates[best]:,.0f} ({best}), nnft {ours:,.0f}: {ours / rates[best]:.1f}×")


def scaling() -> None:
    print("CPU nanoseconds per site and step; an FFT alone would grow 1.75× from L = 16 to 128")
    models = {
        "φ⁴, per force": lambda size: fields.LatticePhi4((size, size), -0.5, 6.0),
        "Villain": lambda size: fields.Villain(size, 0.9),
        "XY": lambda size: fields.XY(size, 1.2),
    }
    warnings.simplefilter("ignore", ConvergenceWarning)  # these runs are only timed
    for name, model in models.items():
        costs = []
        for size in SIZES:
            model(size).run(16, warmup=16)
            run, _, cpu = timed(partial(model(size).run, max(2**20 // size**2, 64) // 2, warmup=96))
            details = run.details
            steps = details["chains"] * (details["steps"] + details["warmup"])
            costs.append(1e9 * cpu / (steps * size**2 * details.get("forces_per_step", 1)))
        shown = ", ".join(
            f"L = {size}: {cost:.0f}" for size, cost in zip(SIZES, costs, strict=True)
        )
        print(f"  {name}: {shown} ({costs[-1] / costs[0]:.2f}×)")


def transition() -> None:
    print("The Villain transition to ±0.002, with compilation")
    found, wall, cpu = timed(lambda: fields.locate_transition(fields.Villain))
    print(f"  K_c = {found.stiffness} in {wall:.0f} s ({cpu:.0f} CPU seconds)")


if __name__ == "__main__":
    print(f"{platform.machine()}, {os.cpu_count()} cores, JAX {jax.__version__}")
    jobs = [transition, grid, phi4, peer, scaling]
    for job in [job for job in jobs if job.__name__ in sys.argv] or jobs:
        job()
