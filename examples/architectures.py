"""Six architectures approach the Gaussian limit with the same exponents. What tells them apart?

Usage: python examples/architectures.py FOLDER
The exit status is 1 if an exponent is more than four errors from α₄ = 1 or α₆ = 2.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nnft import nn, plot, theory

POSITIONS, CHANNELS = 5, 3
PATH = (np.eye(POSITIONS, k=-1) + np.eye(POSITIONS) + np.eye(POSITIONS, k=1)) / 3
BUILDERS = {
    "mlp": lambda widths: nn.Sequential(nn.Flatten(), nn.mlp(widths, "relu")),
    "cnn": lambda widths: nn.cnn(widths, "relu", kernel=(3,), padding="circular"),
    "residual": lambda widths: nn.Sequential(nn.Flatten(), nn.resnet(widths, "relu")),
    "recurrent": lambda widths: nn.rnn(widths, "relu", 1.0),
    "graph": lambda widths: nn.gnn(widths, "relu", graph=PATH),
    "transformer": lambda widths: nn.transformer(widths, "relu", heads=4),
}


def main(folder: Path) -> int:
    x = np.random.default_rng(0).normal(size=(2, POSITIONS, CHANNELS))
    found = theory.compare(BUILDERS, x, widths=(12, 24, 48, 96), depths=(2, 4), samples=10_000)
    print(found)
    folder.mkdir(parents=True, exist_ok=True)
    figure = plot.architectures(found, plot.new_axes(Figure()))
    figure.savefig(folder / "architectures.png", dpi=130)
    gaps = [gap for own in found.limits.values() for gap in (own.alpha4 - 1, own.alpha6 - 2)]
    return int(any(abs(gap.value) > 4 * gap.error for gap in gaps))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
