"""The coupling u = V/K² to 1%, by three methods: `python benchmarks/channels_speed.py`.

Sampled channels run to the end. Explicit weights and `nnft.measure`, both at width 512 and with the
conditional estimator, are timed on a few networks and extrapolated: the variance of a nearly
Gaussian G needs 2/0.01² = 20,000 networks for 1%, and any kurtosis would only add to that.
"""

import time
import warnings
from collections.abc import Callable

import numpy as np

import nnft
from nnft import nn, theory

WIDTH, RTOL = 512, 0.01
NETWORKS = round(2 / RTOL**2)
RNG = np.random.default_rng(0)
IMAGE, TOKENS = RNG.normal(size=(1, 8, 8, 3)), RNG.normal(size=(1, 16, 32))
JOBS = {
    "10-layer ReLU CNN on 8 × 8": (lambda width: nn.cnn([width] * 10, "relu"), IMAGE),
    "6-block transformer on 16 tokens": (lambda width: nn.transformer([width] * 6), TOKENS),
    "the same with 1/√d attention": (
        lambda width: nn.transformer([width] * 6, scaling="sqrt"),
        TOKENS,
    ),
}


def timed(job: Callable[[], object]) -> tuple[float, object]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def by_channels(net: nn.Sequential, x: np.ndarray, seed: int) -> tuple[float, object]:
    return timed(lambda: theory.vertex(net, x, normalize=True, rtol=RTOL, seed=seed)[0, 0, 0, 0])


def by_networks(net: nn.Sequential, x: np.ndarray, method: str, samples: int) -> float:
    def run() -> object:
        return nnft.measure(net, x, 4, samples, estimator="conditional", method=method)

    run()  # compiling is not counted
    return timed(run)[0] * NETWORKS / samples


def main() -> None:
    warnings.simplefilter("ignore", nnft.errors.HeavyTailWarning)  # of the few timed networks
    for name, (build, x) in JOBS.items():
        net = build(WIDTH)
        first, _ = by_channels(net, x, 0)
        runs = [by_channels(net, x, seed) for seed in (1, 2, 3)]
        ours = float(np.median([seconds for seconds, _ in runs]))
        print(f"{name}: u = {runs[0][1]} at width {WIDTH}")
        print(f"  sampled channels  {ours:8.2f} s  (first call, with compiling: {first:.1f} s)")
        for label, method, samples in ("explicit weights", "weights", 32), ("measure", "auto", 64):
            theirs = by_networks(net, x, method, samples)
            print(f"  {label:16}  {theirs:8.0f} s  {theirs / ours:.0f}×, or {theirs / first:.0f}×")
        wide = build(64 * WIDTH)
        by_channels(wide, x, 0)
        print(f"  sampled channels at width {64 * WIDTH:,}: {by_channels(wide, x, 1)[0]:.2f} s")


if __name__ == "__main__":
    main()
