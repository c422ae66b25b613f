"""The eight figures for one hidden ReLU layer, and its three scaling laws with their errors.

Usage: python examples/one_hidden_layer.py FOLDER
The exit status is 1 if a measurement is more than four errors from its exact value.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nnft import nn, plot, sampling, theory

WIDTHS = [8, 16, 32, 64, 128, 256, 512, 1024]


def main(folder: Path) -> int:
    angles = np.linspace(0, np.pi, 12, endpoint=False)
    x = np.sqrt(2) * np.column_stack([np.cos(angles), np.sin(angles)])
    found = theory.diagnose(nn.mlp([128], "relu"), x)
    widths = theory.scan_widths(found, WIDTHS, effort=4)
    weights, flows = theory.scan_weights(found, effort=4), theory.scan_flows(found, effort=4)

    folder.mkdir(parents=True, exist_ok=True)
    figures = [
        (plot.kernel_convergence, [widths]),
        (plot.kernel_matrices, [widths]),
        (plot.fourth_cumulant, [widths]),
        (plot.output_distribution, [widths]),
        (plot.criticality, [weights]),
        (plot.propagation, [weights, flows]),
        (plot.coupling_flows, [flows]),
        (plot.width_suppression, [widths]),
    ]
    for number, (draw, results) in enumerate(figures, 1):
        figure = draw(*results, axes=plot.new_axes(Figure()))
        figure.savefig(folder / f"{number}_{draw.__name__}.png", dpi=130)
    print(f"Wrote {len(figures)} figures to {folder}\n")

    laws = [
        ("kernel error, slope", sampling.fit_power_law(WIDTHS, widths.kernel_error).exponent, -0.5),
        ("κ₄, slope", sampling.fit_power_law(WIDTHS, widths.two_input_kappa4).exponent, -1),
        *(
            (f"excess kurtosis, N = {width}", widths.couplings[index, 0], 15 / width)
            for index, width in enumerate(WIDTHS)
        ),
    ]
    print(f"{'':28}{'measured':>14}{'exact':>10}{'deviation':>11}")
    deviations = [(measured.value - exact) / measured.error for _, measured, exact in laws]
    for (name, measured, exact), deviation in zip(laws, deviations, strict=True):
        print(f"{name:28}{measured!s:>14}{exact:>10.4g}{deviation:>+10.1f}σ")
    return int(np.abs(deviations).max() > 4)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
