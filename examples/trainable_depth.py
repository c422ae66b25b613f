"""The predicted depth scale marks where real tanh networks stop training on handwritten digits.

Usage: python examples/trainable_depth.py FOLDER
The networks are plain JAX, and nnft supplies only the curve. The data is scikit-learn's copy of
the UCI optical digits. The exit status is 1 if the curve separates less than 85% of the runs.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from nnft import theory

SIGMA_W = np.array([0.7, 0.85, 1.0, 1.15, 1.3, 1.5, 1.75, 2.0, 2.4, 2.8])
DEPTHS = np.array([4, 8, 16, 32, 64, 128])
SIGMA_B, WIDTH, BATCH, STEPS, RATE = 0.2, 128, 32, 300, 0.05
REACH = 6
"""Depth scales that a signal survives. It is the usual rule of thumb, and is not fitted here."""


def accuracy_after_training(x: np.ndarray, y: np.ndarray, sigma_w: float, depth: int) -> jax.Array:
    keys = jax.random.split(jax.random.key(depth), 5)
    shapes = (x.shape[1], WIDTH), (depth - 1, WIDTH, WIDTH), (WIDTH, 10)
    weights = [jax.random.normal(k, s) / s[-2] ** 0.5 for k, s in zip(keys, shapes, strict=False)]
    params = [sigma_w * w for w in weights], SIGMA_B * jax.random.normal(keys[3], (depth, WIDTH))

    def logits(params: tuple, x: jax.Array) -> jax.Array:
        (first, hidden, last), biases = params
        h = jnp.tanh(x @ first + biases[0])
        h = jax.lax.scan(lambda h, p: (jnp.tanh(h @ p[0] + p[1]), None), h, (hidden, biases[1:]))[0]
        return h @ last

    def loss(params: tuple, rows: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            logits(params, x[rows]), y[rows]
        ).mean()

    def step(params: tuple, rows: jax.Array) -> tuple[tuple, None]:
        # The curvature grows with depth, so the stable rate falls.
        gradient = jax.grad(loss)(params, rows)
        return jax.tree.map(lambda p, g: p - RATE / depth * g, params, gradient), None

    params = jax.lax.scan(step, params, jax.random.randint(keys[4], (STEPS, BATCH), 0, len(x)))[0]
    return (logits(params, x).argmax(1) == y).mean()


def main(folder: Path) -> int:
    x, y = load_digits(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0).mean()
    run = jax.jit(accuracy_after_training, static_argnums=3)
    accuracy = np.array([[run(x, y, s, int(depth)) for s in SIGMA_W] for depth in DEPTHS])
    fine = np.linspace(SIGMA_W[0] - 0.07, SIGMA_W[-1] + 0.2, 400)
    curve, scales = (
        theory.phase_diagram("tanh", s, SIGMA_B).depth_scale[0] for s in (fine, SIGMA_W)
    )

    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    ax = figure.subplots()
    edges = np.concatenate([fine[:1], (SIGMA_W[1:] + SIGMA_W[:-1]) / 2, fine[-1:]])
    image = ax.pcolormesh(
        edges, np.append(DEPTHS, 2 * DEPTHS[-1]) / 2**0.5, accuracy, vmin=0.1, vmax=1
    )
    figure.colorbar(image, label=f"training accuracy after {STEPS} steps")
    ax.plot(fine, REACH * curve, color="#D55E00", lw=2.5, label=f"{REACH} depth scales, calculated")
    ax.set(
        yscale="log", ylim=(DEPTHS[0] / 2**0.5, DEPTHS[-1] * 2**0.5), xlabel="σw", ylabel="depth"
    )
    ax.set_title(f"tanh networks of width {WIDTH} on digits, σb = {SIGMA_B}", loc="left")
    ax.set_yticks(DEPTHS, DEPTHS)
    ax.minorticks_off()
    ax.legend(loc="lower right")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "trainable_depth.png", dpi=130)

    print("σw       " + "".join(f"{s:6.2f}" for s in SIGMA_W))
    print(f"{REACH} ξc     " + "".join(f"{REACH * scale:6.0f}" for scale in scales))
    for depth, row in zip(DEPTHS, accuracy, strict=True):
        print(f"depth {depth:<3}" + "".join(f"{value:6.2f}" for value in row))
    agree = (accuracy > 0.5) == (DEPTHS[:, None] < REACH * scales)
    print(f"The curve says rightly whether {agree.sum()} of {agree.size} runs pass 50% accuracy.")
    return int(agree.mean() < 0.85)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
