"""The peer of `kernel_speed.py`, neural-tangents 0.6.5: `python kernel_peer.py JOB RESULT.npz`."""

import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from kernel_jobs import Job, data, jobs

jax.config.update("jax_enable_x64", True)
# The package's own __init__ needs TensorFlow, which its kernels do not.
package = importlib.util.find_spec("neural_tangents")
sys.modules["neural_tangents"] = importlib.util.module_from_spec(package)
stax = importlib.import_module("neural_tangents.stax")

# Gauss–Hermite degree 25 is off by 2% here, and nnft by 1e-9, so the choice favours the peer.
TANH_DEGREE = 25


def network(layers: list[dict[str, Any]]) -> Any:
    def layer(item: dict[str, Any]) -> Any:
        sigmas = {"W_std": item.get("sigma_w"), "b_std": item.get("sigma_b")}
        return {
            "dense": lambda: stax.Dense(item["width"], **sigmas),
            "conv": lambda: stax.Conv(item["channels"], (3, 3), padding="SAME", **sigmas),
            "relu": stax.Relu,
            "tanh": lambda: stax.ElementwiseNumerical(jax.numpy.tanh, TANH_DEGREE),
            "avg_pool": lambda: stax.AvgPool((2, 2), (2, 2)),
            "global_avg_pool": stax.GlobalAvgPool,
            "flatten": stax.Flatten,
            "layer_norm": stax.LayerNorm,
            "aggregate": lambda: stax.Aggregate(1, 0, 2),
            "attention": lambda: stax.GlobalSelfAttention(item["width"], 16, 16, 4),
            "residual": lambda: stax.serial(
                stax.FanOut(2),
                stax.parallel(stax.Identity(), network(item["layers"])),
                stax.FanInSum(),
            ),
        }[item["type"]]()

    return stax.serial(*map(layer, layers))


def candidates(job: Job) -> list[tuple[str, int, Any]]:
    """Each setting to try: its name, its batch size, and a function of two (inputs, graphs)."""
    if job.layers:
        kernel = network(job.layers)[2]

        def analytic(a: Any, b: Any, params: None) -> Any:
            b = a if b is None else b
            graphs = {} if a[1] is None else {"pattern": (a[1], b[1])}
            return kernel(a[0], b[0], "ntk", **graphs)

        return [(f"batch {size}", size, analytic) for size in job.batches]
    empirical = importlib.import_module("neural_tangents._src.empirical")
    # Its fastest implementation uses names that JAX 0.4.30 no longer exports.
    empirical.ad = sys.modules[empirical.ad.JVPTracer.__module__]
    empirical.ad.config.jax_enable_checks = False

    def by(method: str) -> Callable[..., Any]:
        chosen = empirical.NtkImplementation[method.upper()]
        ntk = empirical.empirical_ntk_fn(job.model()[0], vmap_axes=0, implementation=chosen)
        return lambda a, b, params: ntk(a[0], None if b is None else b[0], params)

    return [(f"{method}, batch {size}", size, by(method)) for method, size in job.batches]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def main(name: str, path: str) -> None:
    job, inputs = jobs()[name], data(name)
    points = len(inputs[0])

    def batches(size: int) -> list[Any]:
        cuts = (slice(start, start + size) for start in range(0, points, size))
        return jax.device_put([[None if a is None else a[cut] for a in inputs] for cut in cuts])

    def whole(function: Callable[..., Any], parts: list[Any]) -> np.ndarray:
        columns = parts if len(parts) > 1 else [None]
        blocks = jax.device_get([[function(a, b, params) for b in columns] for a in parts])
        return np.block(blocks) if len(parts) > 1 else blocks[0][0]

    params, trials = job.model and jax.device_put(job.model()[1]), []
    for setting, size, function in candidates(job):
        arguments = *[*batches(size), None][:2], params
        compiling, compiled = timed(lambda f=function, a=arguments: jax.jit(f).lower(*a).compile())
        once, block = timed(compiled, *arguments)
        once = min([once, *(timed(compiled, *arguments)[0] for _ in range(4 * (once < 2)))])
        trials.append((once * (points / size) ** 2, compiling, setting, size, compiled, block))
    estimate, compiling, setting, size, compiled, block = min(trials, key=lambda trial: trial[0])
    runs = [(estimate, block)]
    if size < points or estimate < 5:
        runs = [timed(whole, compiled, batches(size)) for _ in range(1 if estimate > 5 else 3)]
    seconds = min(seconds for seconds, _ in runs)
    np.savez(path, ntk=runs[0][1], seconds=seconds, first=seconds + compiling, setting=setting)


if __name__ == "__main__":
    main(*sys.argv[1:])
