"""Where a model attends, and the scores that it does so with."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from nnft.adapters.graph import Graph
from nnft.adapters.tape import Op

FUSED, FUSED_WITH_WEIGHTS = "scaled_dot_product_attention", "multi_head_attention_forward"
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum", "dot_general")
_MOST_SEARCHED = 24
"""How many values before a softmax are searched for the product of queries and keys."""


def find_attentions(graph: Graph) -> dict[int, int]:
    """For each attention, the operation that multiplies its queries and keys."""
    found = {}
    for number in graph.live:
        op = graph.ops[number]
        if (op.name == FUSED and len(op.inputs) >= 3) or (
            op.name == FUSED_WITH_WEIGHTS and len(op.shape) == 3
        ):
            found[number] = number
        elif _is_softmax(graph.ops, op) and (product := _scores_behind(graph.ops, number)):
            found[number] = product
    return found


def fused_scores(
    op: Op, queries: Float[np.ndarray, "... queries d"], keys: Float[np.ndarray, "... keys d"]
) -> Float[np.ndarray, "... queries keys"]:
    """The scores QKᵀ/√d inside `scaled_dot_product_attention`, before any mask."""
    if keys.ndim > 2:  # grouped-query attention has fewer heads of keys
        keys = np.repeat(keys, max(queries.shape[-3] // keys.shape[-3], 1), axis=-3)
    return (op.scale or queries.shape[-1] ** -0.5) * queries @ keys.mT


def _is_softmax(ops: Sequence[Op], op: Op) -> bool:
    if op.name == "div" and len(op.inputs) == 2:  # written out, as JAX 0.10 does
        return ops[op.inputs[0]].name == "exp"
    return op.name == "softmax"


def _scores_behind(ops: Sequence[Op], number: int) -> int | None:
    """The product of two signals that a softmax is taken of, if it is attention."""
    pending = [number]
    for value in pending:
        op = ops[value]
        if op.name in _PRODUCTS and len(op.inputs) > 1 and not op.weights:
            return value
        if not op.weights and len(pending) < _MOST_SEARCHED:
            same = (n for n in op.inputs if ops[n].size == op.size)
            pending += [n for n in same if ops[n].floating and n not in pending]
    return None
