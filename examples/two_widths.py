"""The 1/width theory against networks with explicit weights, at two widths.

Usage: python examples/two_widths.py
The relative gap is of order 1/width, so it should halve. The exit status is 1 if a gap at the
larger width is more than four errors from half of that at the smaller.
"""

import sys

import numpy as np

from nnft import kernels, nn, sampling, theory

X = np.array([[1.2, 0.3, -0.5, 0.8], [0.4, 1.1, 0.2, 0.9]])
WIDTHS, SAMPLES = (12, 24), 400_000
NAMES = "V[01,01]", "Var Θ01 (A, B)", "Cov(G00, Θ00) (D)", "Cov(f0², Θ00) (D, F)"


def gaps(net: nn.Sequential, seed: int) -> sampling.Estimate:
    """Measurement over theory, less one."""
    draws = kernels.sample(net, X, SAMPLES, seed, method="weights")
    columns = [draws.nngp[:, 0, 1], draws.ntk[:, 0, 1], draws.nngp[:, 0, 0], draws.ntk[:, 0, 0]]
    columns.append(draws.outputs[:, 0] ** 2)
    measured = sampling.cumulants(np.column_stack(columns), 2, at=[(0, 0), (1, 1), (2, 3), (4, 3)])
    found = theory.corrections(net, X, at=[(0, 1, 0, 1), (0, 0, 0, 0)])
    expected = found.V[0], found.ntk_covariance[0], found.D[1], found.D[1] + 2 * found.F[1]
    return measured / np.array(expected) - 1


def main() -> int:
    worst = 0.0
    print(f"{'relative gap':30}{f'width {WIDTHS[0]}':>14}{f'width {WIDTHS[1]}':>14}{'ratio':>12}")
    for activation in "relu", "gelu":
        narrow, wide = (gaps(nn.mlp([n] * 2, activation, 1.4, 0.3), n) for n in WIDTHS)
        for index, name in enumerate(NAMES):
            cells = narrow[index], wide[index], narrow[index] / wide[index]
            print(f"{activation:6}{name:24}{cells[0]!s:>14}{cells[1]!s:>14}{cells[2]!s:>12}")
        excess = wide - narrow / 2
        worst = max(worst, np.abs(excess.value / excess.error).max())
    return int(worst > 4)


if __name__ == "__main__":
    sys.exit(main())
