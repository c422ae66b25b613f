"""The finite-width calls beside their baselines: `python benchmarks/finite_width.py`."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import cubature
import jax
import jax.numpy as jnp
import numpy as np

from nnft import kernels, nn, theory

DEPTH, FEATURES, SIGMA_W, SIGMA_B = 10, 16, 1.4, 0.3
WIDTHS = [256] * DEPTH
NET = nn.mlp(WIDTHS, "tanh", SIGMA_W, SIGMA_B)


def inputs(points: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(points, FEATURES))


def timed(job: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The best of several times, and the result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result


def tensors(x: np.ndarray, **options: Any) -> dict[str, np.ndarray]:
    found = theory.corrections(NET, x, **options)
    return {name: getattr(found, name) for name in cubature.TENSORS}


def worst_error(found: dict[str, np.ndarray], truth: dict[str, np.ndarray]) -> float:
    """Relative to each tensor's largest entry."""
    return max(np.abs(found[name] - own).max() / np.abs(own).max() for name, own in truth.items())


def four_inputs() -> None:
    x = inputs(4)
    first, _ = timed(lambda: tensors(x))
    truth = tensors(x, tolerance=1e-9)
    # Each side is charged only for the loosest of its tolerances that reaches its target.
    for tolerance in 1e-2, 7e-3, 5e-3, 3e-3, 2e-3, 1.4e-3, 1e-3, 5e-4:
        settings = x, WIDTHS, SIGMA_W, SIGMA_B, tolerance, "genz-malik"
        theirs, rough = timed(lambda settings=settings: cubature.corrections(*settings))
        if worst_error(rough, truth) <= 1e-3:
            break
    print(f"All tensors, 4 inputs, {DEPTH} tanh layers")
    print(f"  SciPy cubature  {theirs:8.3f} s  error {worst_error(rough, truth):.0e}")
    loosest = next(
        t for t in (1e-4, 1e-5, 1e-6) if worst_error(tensors(x, tolerance=t), truth) < 1e-6
    )
    for name, options in (f"tolerance={loosest:g}", {"tolerance": loosest}), ("by default", {}):
        ours, found = timed(lambda options=options: tensors(x, **options), 30)
        error = worst_error(found, truth)
        print(f"  nnft            {ours:8.3f} s  error {error:.0e}  {theirs / ours:.0f}×  {name}")
    print(f"  nnft's first call, with compiling: {first:.2f} s")


def many_inputs() -> None:
    x = inputs(16)
    seconds, found = timed(lambda: tensors(x))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    corner = {name: own[(slice(4),) * own.ndim] for name, own in found.items()}
    error = worst_error(corner, tensors(x[:4], tolerance=1e-9))
    print(
        f"All tensors, 16 inputs: {seconds:.1f} s, compiling included; error {error:.0e}; ", end=""
    )
    print(f"{peak:.2f} GB at most in the process")
    for activation in "tanh", "relu":
        net = nn.mlp([256] * 2, activation, SIGMA_W, SIGMA_B)
        seconds, _ = timed(lambda net=net: theory.four_point(net, inputs(64)))
        print(f"Four-point tensor, 64 inputs, {activation}: {seconds / 2:.1f} s a layer")


def explicit_ntk(key: jax.Array, x: np.ndarray, width: int, depth: int) -> jax.Array:
    """The baseline. One backward pass gives δ, and each layer adds (δδᵀ)∘G."""
    sizes = [x.shape[1], *[width] * depth, 1]
    keys = jax.random.split(key, (depth + 1, 2))

    def output(nudges: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        h, grams = x, []
        for (weight_key, bias_key), nudge in zip(keys, nudges, strict=True):
            fan_in, units = h.shape[1], nudge.shape[1]
            grams.append(SIGMA_B**2 + SIGMA_W**2 / fan_in * h @ h.T)
            z = SIGMA_W / fan_in**0.5 * (h @ jax.random.normal(weight_key, (fan_in, units)))
            z += SIGMA_B * jax.random.normal(bias_key, (units,)) + nudge
            h = jnp.tanh(z)
        return z.sum(), grams

    deltas, grams = jax.grad(output, has_aux=True)([jnp.zeros((len(x), n)) for n in sizes[1:]])
    return sum(delta @ delta.T * gram for delta, gram in zip(deltas, grams, strict=True))


def ntk_draws(width: int = 1024, depth: int = 8, samples: int = 4000) -> None:
    x, rates = inputs(4), []
    with jax.enable_x64():
        draw = jax.jit(jax.vmap(lambda key: explicit_ntk(key, x, width, depth)))
        for batch in 1, 4:
            keys = jax.random.split(jax.random.key(0), batch)
            rates.append(batch / timed(lambda keys=keys: np.asarray(draw(keys)), 5)[0])
    net = nn.mlp([width] * depth, "tanh", SIGMA_W, SIGMA_B)
    ours = samples / timed(lambda: kernels.sample(net, x, samples), 3)[0]
    print(f"NTK draws, width {width}, {depth} layers, 4 inputs")
    print(f"  explicit weights {max(rates):8.1f} a second")
    print(f"  nnft             {ours:8.0f} a second  {ours / max(rates):.0f}×")


def phase_diagram() -> None:
    grid = np.linspace(0.5, 3, 100), np.linspace(0, 1, 100)
    first, _ = timed(lambda: theory.phase_diagram("tanh", *grid))
    again, _ = timed(lambda: theory.phase_diagram("tanh", *grid), 3)
    print(f"Phase diagram, 100 × 100, tanh: {first:.2f} s with compiling, then {again:.2f} s")


JOBS = {job.__name__: job for job in (four_inputs, many_inputs, ntk_draws, phase_diagram)}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        JOBS[sys.argv[1]]()
    else:
        for name in JOBS:  # each in a process of its own, so that first calls are really first
            subprocess.run([sys.executable, __file__, name], check=True)
