"""Calculated kernels and token correlations of converted models, beside those of the real ones.

Run from the repository's root: python -m benchmarks.converted_models [NAME …]

"One" is the root mean square gap between one real model's kernel and the calculated one, relative
to that. It falls as 1/√width, though a head of 256 outputs leaves about 10% in the NNGP. "Mean" is
the gap of the mean over models, and σ the largest gap of one of its entries in standard errors,
both at the largest width. The errors leave out the noise of the sigmas, which come from one model.
"""

import sys

from tests.nn.convert import zoo

WIDTHS, DRAWS = (36, 324), 16


def main(names: list[str]) -> None:
    columns = " | ".join(f"one, width {width}" for width in WIDTHS)
    print(f"| model | kernel | {columns} | mean | σ |\n" + "|---" * (4 + len(WIDTHS)) + "|")
    for name in names:
        gaps = [zoo.kernel_gaps(zoo.CASES[name], width, DRAWS) for width in WIDTHS]
        _, means, sigmas = gaps[-1]
        for n, kind in enumerate(("NNGP", "NTK")):
            singles = " | ".join(f"{single[n]:.1%}" for single, _, _ in gaps)
            print(f"| {name} | {kind} | {singles} | {means[n]:.1%} | {sigmas[n]:.1f} |", flush=True)
    print(f"\n| model | token correlation, calculated | models.check, width {WIDTHS[-1]} |")
    print("|---" * 3 + "|")
    for name in names:
        if zoo.CASES[name].blocks:
            calculated, mean, error = zoo.token_correlations(zoo.CASES[name], WIDTHS[-1], DRAWS)
            found = f"{float(calculated.value):.4f} ± {float(calculated.error):.4f}"
            print(f"| {name} | {found} | {mean:.4f} ± {error:.4f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(zoo.CASES))
