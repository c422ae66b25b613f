"""First and repeated calls, at a usual size and at ten times that: `calls.py [WORD …]`.

Each row has its own process and an empty cache of compiled code. A repeat has another seed and
another σw or coupling. Only the rows that contain one of the words are run.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

X = np.random.default_rng(5).normal(size=(7000, 20))
Y = np.sin(X[:, 0]) + 0.3 * X[:, 19]


def commands(n: int, v: int) -> dict[str, str]:
    """Here and in `calls`, n is 1 or 10, and v is 1 for the repeat."""
    network = f"--sigma-w {1.3 + v / 9} --sigma-b 0.1 --seed {v}"
    return {
        "report, 15 layers": f"report --depth {15 * n} {network}",
        "report --out, 15 layers": f"report --depth {15 * n} {network} --out r.html",
        "kernel, 700 rows": f"kernel --activation relu {network} --data {n}.csv --save K.npy",
        "sweep, 3 widths": f"sweep --width 50:500:{3 * n} {network}",
        "learner, 700 rows": f"learner --data {n}.csv --target -1 --model ridge --seed {v}",
    }


def calls() -> dict[str, Callable[[int, int], Any]]:
    import equinox as eqx
    import jax
    import optax

    import nnft
    from nnft import fields, kernels, learners, models, nn, theory, worldsheet

    def net(v: int, phi: str = "relu", depth: int = 5, width: int = 200) -> nn.Sequential:
        return nn.mlp([width] * depth, phi, 1.3 + v / 9, 0.1)

    def apply(params: Any, x: Any) -> Any:
        return jax.numpy.tanh(x @ params[0] / 4) @ params[1] / 5

    def model(n: int, v: int) -> Any:
        return eqx.nn.MLP(20, 3, 96, 6 * n, key=jax.random.key(v))

    def learner(n: int, v: int) -> Any:
        params, optimizer = (X[:24].T, X[:24, 0]), optax.sgd(0.1 + v / 99)
        return learners.from_training(apply, params, X[:50], optimizer, 300 * n)

    def scalar(v: int) -> Any:
        return fields.FreeScalar(dim=3, mass=1.0 + v, cutoff=10.0, width=300)

    return {
        "sample, 20,000 draws": lambda n, v: nnft.sample(net(v), X[:3], 20_000 * n, v),
        "measure, order 4, 3 inputs": lambda n, v: nnft.measure(net(v), X[: 3 * n], 4, 2000, v),
        "correlator, order 4, tanh, 6 layers": lambda n, v: nnft.correlator(
            net(v, "tanh", 6 * n, 2000), X[:3], 4
        ),
        "kernel, tanh, 300 inputs": lambda n, v: nnft.kernel(net(v, "tanh"), X[: 300 * n]),
        "KernelRegressor, 300 inputs": lambda n, v: (
            kernels.KernelRegressor(net(v)).fit(X[: 300 * n], Y[: 300 * n]).predict(X[-100:])
        ),
        "theory.corrections, 2 inputs": lambda n, v: theory.corrections(net(v), X[: 2 * n]),
        "theory.train, 100 steps": lambda n, v: theory.train(
            net(v, depth=2, width=48), X[:40], Y[:40], steps=100 * n, networks=16, seed=v
        ),
        "models.check, 6 layers": lambda n, v: models.check(model(n, v), X[:64]),
        "models.tune, 6 layers": lambda n, v: models.tune(model(n, v), X[:64]),
        "FreeScalar, 5,000 draws": lambda n, v: nnft.measure(scalar(v), X[:3, :3], 2, 5000 * n, v),
        "LatticePhi4, 12² sites": lambda n, v: fields.LatticePhi4(
            (round(12 * n**0.5),) * 2, mass2=-0.4, coupling=5.0 + v
        ).run(500, v, warmup=200),
        "FreeBoson, 20,000 draws": lambda n, v: worldsheet.FreeBoson(
            width=8, uv=0.5, ir=100
        ).central_charge(estimator="conditional", samples=20_000 * n, seed=v),
        "learners.series, 300 steps": lambda n, v: learners.series(learner(n, v), Y[:50], 4),
    }


def seconds(call: Callable[..., object], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def time_call(name: str) -> None:
    warnings.simplefilter("ignore")
    call = calls()[name]
    times = [seconds(call, n, v) for n in (1, 10) for v in (0, 1)]
    show(name, times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def time_command(name: str) -> None:
    for n in 1, 10:
        np.savetxt(f"{n}.csv", np.column_stack([X, Y])[: 700 * n], "%.6f", ",")
    lines = [commands(n, v)[name] for n in (1, 10) for v in (0, 1)]
    nnft = sys.executable, "-m", "nnft"
    times = [seconds(subprocess.check_output, [*nnft, *line.split()]) for line in lines]
    show(f"nnft {name}", times, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def show(name: str, times: list[float], kibibytes: int) -> None:
    cells = " | ".join(f"{float(f'{t:.2g}'):g}" for t in times)
    print(f"| {name} | {cells} | {kibibytes * 1024 / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--row"]:
        (time_command if sys.argv[2] in commands(1, 0) else time_call)(sys.argv[2])
        sys.exit()
    print("| call | first, s | repeat | ten times: first | repeat | peak GB |")
    for name in (*calls(), *commands(1, 0)):
        if any(word in name for word in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                cache = {"JAX_COMPILATION_CACHE_DIR": folder if name in commands(1, 0) else ""}
                command = [sys.executable, Path(__file__).resolve(), "--row", name]
                subprocess.run(command, cwd=folder, env=os.environ | cache, check=True)
