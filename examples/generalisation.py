"""Do the couplings of a trained ensemble tell generalisation from overfitting?

Usage: python examples/generalisation.py FOLDER
Narrow ReLU networks learn handwritten digits (scikit-learn's copy of the UCI optical digits) with
true, half-shuffled and shuffled training labels. The test labels are always true.
"""

import sys
from pathlib import Path

import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from nnft import nn, plot, theory

ROWS, WIDTH, NETWORKS = 128, 32, 256
STEPS = [3, 10, 20, 40, 80, 160, 320, 640]
LABELS = {"true labels": 0, "half shuffled": ROWS // 2, "shuffled": ROWS}
COLOURS = "#0072B2", "#E69F00", "#D55E00"


def main(folder: Path) -> int:
    x, digits = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(x))[: 2 * ROWS]
    x, y = ((x - x.mean(0)) / x.std(0).mean())[order], np.eye(10)[digits[order]] - 0.1
    net, adam = nn.mlp([WIDTH] * 2, "relu", outputs=10), optax.adam(0.05)
    figure = Figure()
    axes = plot.new_axes(figure)

    columns = "train error", "test error", "gap", "wrong, test", "variance", "skewness", "kurtosis"
    print(f"{'':22}" + "".join(f"{name:>14}" for name in columns))
    for (name, count), colour in zip(LABELS.items(), COLOURS, strict=True):
        labels = np.vstack([rng.permutation(y[:count]), y[count:ROWS]])
        found = theory.train(
            *(net, x[:ROWS], labels, x[ROWS:], y[ROWS:]),
            optimizer=adam,
            steps=STEPS,
            networks=NETWORKS,
            dtype="float32",
        )
        errors = found.train_error, found.test_error, found.gap, found.misclassified[:, 1]
        for index in 0, 4, -1:
            values = (*errors, found.variance, found.skewness, found.kurtosis)
            cells = "".join(f"{value[index]!s:>14}" for value in values)
            print(f"{name:14}{found.steps[index]:>5}   {cells}")
        for ax, coupling in zip(axes, (found.kurtosis, found.skewness), strict=True):
            points = (
                found.gap.value[2:],
                coupling.value[2:],
                coupling.error[2:],
                found.gap.error[2:],
            )
            ax.errorbar(*points, fmt="o-", ms=4, lw=1, color=colour, label=name)
            ax.plot(points[0][-1], points[1][-1], "s", ms=8, color=colour)
    for ax, title in zip(axes, ("Quartic coupling", "Cubic coupling"), strict=True):
        ax.set_title(f"{title}, step {STEPS[1]} to {STEPS[-1]} (squares)", loc="left")
        ax.set_xlabel("test error − training error")
    axes[0].set_ylabel("excess kurtosis at test inputs")
    axes[1].set_ylabel("skewness at test inputs")
    axes[1].legend()
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / "generalisation.png", dpi=130)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
