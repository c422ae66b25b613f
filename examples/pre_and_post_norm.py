"""Pre-norm against post-norm transformers at initialisation, calculated beside measured.

Usage: python examples/pre_and_post_norm.py FOLDER
Post-norm blocks make the tokens of a sequence alike exponentially fast, and pre-norm blocks only as
a power of the depth. The exit status is 1 if the calculation does not show that, or if a measured
number is further from it than four errors and its own order in 1/heads.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nnft import nn, plot, sampling, theory

BLOCKS, WIDTH, HEADS, TOKENS = 12, 128, 16, 8
COLOURS = {"pre": "#0072B2", "post": "#D55E00"}


def transformer(norm: str) -> nn.Sequential:
    return nn.transformer([WIDTH] * BLOCKS, heads=HEADS, scaling="sqrt", norm=norm)


def exp(logs: sampling.Estimate) -> sampling.Estimate:
    return sampling.derive(np.exp, logs)


def draw_both(results: dict, path: Path) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    titles = {
        "token_decorrelation": "1 − cosine between tokens",
        "variance": "Variance",
        "gain": "Gain",
    }
    for ax, (quantity, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for norm, (calculated, measured) in results.items():
            line, points = exp(calculated.by_block(quantity)), exp(measured.by_block(quantity))
            bars = np.where(points.reliable, points.error, np.nan)
            ax.plot(line.value, color=COLOURS[norm], label=f"{norm}-norm")
            ax.errorbar(range(BLOCKS + 1), points.value, bars, fmt=".", color=COLOURS[norm])
        ax.set(title=title, xlabel="block", xticks=range(0, BLOCKS + 1, 4), yscale="log")
        ax.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(0).normal(size=(2, TOKENS, 16))
    results, agree = {}, True
    for norm in COLOURS:
        net = transformer(norm)
        calculated = theory.propagation(net, x, samples=2**14)
        measured = theory.measure_propagation(net, x, samples=128)
        results[norm] = calculated, measured
        print(f"{norm}-norm, after {BLOCKS} blocks: calculated, measured, and the law")
        for quantity, law in calculated.laws.items():
            wide, real = (exp(each.by_block(quantity)[-1]) for each in results[norm])
            print(f"  {quantity:20} {wide!s:12} {real!s:12} {law}")
            gap = measured.change(quantity) - calculated.change(quantity)
            agree &= bool(abs(gap.value) < 4 * gap.error + BLOCKS / HEADS / 4)
        u = measured.u[calculated.u_layers[-1] - measured.layers[0]]
        print(f"  {'u':20} {calculated.u[-1]!s:12} {u!s:12}")
        for draw in plot.depth_signal, plot.depth_response:
            figure = draw(calculated, measured, plot.new_axes(Figure()))
            figure.savefig(folder / f"{norm}_norm_{draw.__name__}.png", dpi=130)
    draw_both(results, folder / "pre_and_post_norm.png")
    print(
        "Critical branch scale of post-norm:", theory.critical_scale(transformer("post"), x).value
    )
    pre, post = (results[norm][0].laws["token_decorrelation"] for norm in COLOURS)
    return int(not (agree and post.kind == "exponential" and post.rate.value < 4 * pre.rate.value))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
