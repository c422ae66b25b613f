"""`nnft.kernel`: formulas where there are some, and otherwise sampled channels."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft import kernels, nn, sampling
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import NoTheoryError
from nnft.jobs.scope import Executor
from nnft.nn._inputs import checked_inputs
from nnft.nn._sequential import as_network


@sampling.long_job()
def kernel(
    net: nn.Sequential,
    x1: ArrayLike | nn.Inputs,
    x2: ArrayLike | nn.Inputs | None = None,
    *,
    kind: str = "both",
    blocks: bool = False,
    out: PathLike | None = None,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
    executor: Executor = None,
    checkpoint: PathLike | None = None,
) -> nn.Kernel:
    """The infinite-width NNGP and NTK of one output of any network, of shape (P1, P2).

    They are arrays from `kernels.kernel`, whose arguments these are, if all layers have formulas.
    Otherwise they are `Estimate`s from `kernels.limit`, which has no `out` and works in float64.

    Examples:
        >>> import nnft
        >>> found = nnft.kernel(nnft.nn.mlp([512], "relu"), [[1.0, 0.0], [0.0, 1.0]])
        >>> found.nngp.round(4).tolist()  # 1/π between orthogonal inputs
        [[1.0, 0.3183], [0.3183, 1.0]]
    """
    try:
        return kernels.kernel(
            net, x1, x2, kind=kind, blocks=blocks, out=out, dtype=dtype, memory=memory
        )
    except NoTheoryError:
        if out is not None:
            raise
    found = kernels.limit(net, x1, x2, kind=kind, memory=memory)
    if not blocks:
        return found
    identity = np.eye(as_network(net).output_shape(checked_inputs("x1", x1).shape[1:])[-1])
    return nn.Kernel(
        *(
            None if each is None else sampling.derive(np.multiply.outer, each, identity)
            for each in found
        )
    )
