"""Beta functions of any block that repeats, such as a residual or a transformer block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from nnft import _checks, nn, sampling
from nnft._display import Tabular
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError
from nnft.jobs.scope import Executor
from nnft.nn._channels.replicas import Effort
from nnft.sampling import Estimate
from nnft.theory._propagation import channels
from nnft.theory._propagation.laws import DepthLaw, depth_law
from nnft.theory._propagation.profile import QUANTITIES, calculated, checked_problem
from nnft.theory._propagation.trunk import Trunk, before_norm

_DEPTHS_OF_U = 4


class CouplingFlow(NamedTuple):
    """One coupling g, after each of `depths` blocks."""

    depths: Int[np.ndarray, " depths"]
    values: Estimate
    law: DepthLaw

    @property
    def beta(self) -> Estimate:
        """dg/dl, the change in each block from one of `depths` to the next: β at `values[:-1]`."""
        return sampling.derive(np.diff, self.values) / np.diff(self.depths)


@dataclass(frozen=True, repr=False)
class BlockFlow(Tabular):
    """The couplings' flows. Blocks whose laws agree are in one universality class."""

    couplings: dict[str, CouplingFlow]
    """"variance", "decorrelation" and "token_decorrelation" (1 − cosine), "gain" and "quartic" (u).

    One that the inputs do not have, or that is zero, is left out. In a block that ends in a norm,
    u is taken before that.
    """

    def __getitem__(self, coupling: str) -> CouplingFlow:
        return self.couplings[_checks.choice("coupling", coupling, self.couplings)]

    def table(self) -> tuple[Sequence[str], Sequence[Sequence[object]]]:
        rows = [
            [name, flow.values[-1], flow.beta[-1], str(flow.law)]
            for name, flow in self.couplings.items()
        ]
        return ("coupling", "at the end", "β there", "with depth"), rows


@sampling.long_job("memory")
def block_flow(
    block: nn.Layer | Sequence[nn.Layer],
    x: ArrayLike | nn.Inputs,
    *,
    depth: int = 32,
    stem: nn.Layer | None = None,
    quartic: bool = True,
    rtol: float | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> BlockFlow:
    """The beta functions of a block that repeats with new weights, and its universality class.

    Args:
        block: A layer, or a list of layers, that keeps the signal's shape.
        x: A few inputs, as an array or as `nn.Inputs`. The flows start from them.
        depth: How many blocks to follow, from 8. The laws are those of the second half.
        stem: What comes before the blocks; by default a `Dense` layer of their width.
        quartic: Whether to follow u too, at four depths. It doubles the work.
        rtol: As for `propagation`.
        samples: How many channels to draw, in place of `rtol`.
        seed: Equal seeds give equal draws.
        memory: The budget for working memory.
        executor: Where to draw: a `concurrent.futures` executor or a Dask `Client`.
        checkpoint: A file from which the same call continues.

    Examples:
        A pre-norm block adds the same variance at any depth:

        >>> from nnft import nn, theory
        >>> block = nn.Residual(nn.LayerNorm(), nn.Dense(64))
        >>> law = theory.block_flow(block, [[1.0, 1.0]], depth=8, quartic=False)["variance"].law
        >>> law.kind, round(float(law.exponent.value))
        ('power', 1)
    """
    block = nn.Sequential(*block) if isinstance(block, Sequence) else nn.Sequential(block)
    depth = _checks.integer("depth", depth, 2 * _DEPTHS_OF_U, 4096)
    effort = Effort.checked(rtol, samples, seed, memory)
    widths = [layer.width for layer in block.walk() if hasattr(layer, "width")]
    if stem is None and not widths:
        raise InputError(
            "`block` has no layer with a width, so give a `stem`, such as nn.Dense(64)."
        )
    stem = nn.Sequential(nn.Dense(widths[-1]) if stem is None else stem)
    if stem.deterministic:
        raise InputError("`stem` must have a layer with weights, such as nn.Dense.")
    net, inputs = checked_problem(nn.Sequential(stem, *[block] * depth), x)
    ends = len(stem.layers) - 1 + len(block.layers) * np.arange(depth + 1)
    size, trunk = channels.usual_size(net), Trunk(ends, np.zeros(len(net.layers), bool))
    found = replace(calculated(net, inputs, size, effort), trunk=trunk)
    couplings = {
        name: CouplingFlow(
            np.arange(depth + 1),
            sampling.derive(np.exp, found.logs[QUANTITIES.index(name), ends - found.layers[0]]),
            law,
        )
        for name, law in found.laws.items()
    }
    if _checks.flag("quartic", quartic):
        depths = np.arange(1, _DEPTHS_OF_U + 1) * depth // _DEPTHS_OF_U
        u = channels.coupling(
            net, inputs, [before_norm(net, end) for end in ends[depths]], size, effort
        )
        if (u.value > channels.ZERO_COUPLING).all():
            law = depth_law(sampling.derive(channels.logarithm, u), depths)
            couplings["quartic"] = CouplingFlow(depths, u, law)
    return BlockFlow(couplings)
