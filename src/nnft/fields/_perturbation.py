"""First-order perturbation theory about any ensemble whose cumulants are known."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np

from nnft.algebra import set_partitions
from nnft.fields._potential import Quartic

Cumulants = Callable[[np.ndarray, np.ndarray], np.ndarray]


def first_order(
    cumulants: Cumulants,
    components: int,
    potential: Quartic,
    points: np.ndarray,
    nodes: np.ndarray,
    weights: np.ndarray,
) -> float:
    """−∫ κ(φ(x₁), …, φ(xₙ), V(φ(y))) dy, for one entry's points and a rule for the integral.

    The cumulant with a product is a sum over partitions in which every block holds a factor of the
    product. Gaussian ensembles keep only pairs; at finite width all blocks count.
    """

    @cache
    def block(external: tuple[int, ...], vertex: tuple[int, ...]) -> np.ndarray:
        fixed = np.broadcast_to(points[list(external)], (len(nodes), len(external), nodes.shape[1]))
        where = np.concatenate([fixed, nodes[:, None].repeat(len(vertex), 1)], 1)
        return cumulants(where, np.tile((0,) * len(external) + vertex, (len(nodes), 1)))

    total = np.zeros(len(nodes))
    for pairs, strength in (1, potential.mass2 / 2), (2, potential.coupling / 24):
        for chosen in product(range(components), repeat=pairs) if strength else ():
            for blocks, count in _linked(len(points), tuple(sorted(2 * chosen))).items():
                total += strength * count * math.prod(block(*parts) for parts in blocks)
    return float(-weights @ total)


@cache
def _linked(order: int, vertex: tuple[int, ...]) -> Counter:
    """The distinct partitions, as blocks (external points, the vertex's components), counted."""
    return Counter(
        tuple(
            sorted(
                (
                    tuple(i for i in b if i < order),
                    tuple(vertex[i - order] for i in b if i >= order),
                )
                for b in blocks
            )
        )
        for blocks in set_partitions(order + len(vertex))
        if all(max(b) >= order for b in blocks)
    )
