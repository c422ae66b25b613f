"""A Flax or Equinox model as a function for `kernels.empirical`."""

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from nnft import kernels, nn
from nnft.adapters.batch import Batch, is_array, to_numpy
from nnft.adapters.frameworks import adapt
from nnft.adapters.jax_models.adapter import JaxAdapter
from nnft.adapters.objective import first_output
from nnft.adapters.types import Data
from nnft.errors import InputError
from nnft.kernels._empirical.batches import row_count
from nnft.models._kernel.request import Request
from nnft.models._kernel.selection import check_output_count


def jax_kernel(adapter: JaxAdapter, request: Request) -> nn.Kernel:
    leaves, tree = jax.tree.flatten(adapter.parameters)
    if not leaves:
        raise InputError("The model has no parameters.")
    model, key = adapter.rebuilt(adapter.parameters), adapter.key
    dtype = np.dtype(np.float64 if any(a.dtype == np.float64 for a in leaves) else np.float32)

    def split(batch: Batch) -> tuple[Data, Data]:
        """The arrays with a row for each input, and the arguments that all inputs share."""
        return eqx.partition(batch.map(to_numpy), lambda a: is_array(a) and len(a) == batch.size)

    def inputs(batch: Batch) -> PyTree:
        return split(batch)[0], request.selection.token_weights(batch)

    shared = split(request.rows)[1]
    if request.columns is not None and not eqx.tree_equal(shared, split(request.columns)[1]):
        raise InputError("`x1` and `x2` must have the same arguments, but for their rows.")

    def apply(leaves: list[Array], x: PyTree) -> Array:
        data, token_weights = eqx.combine(x[0], shared), x[1]
        on_rows = adapt(model, Batch(data, row_count(x), None), request.settings)
        assert isinstance(on_rows, JaxAdapter)
        result = on_rows.apply(jax.tree.unflatten(tree, leaves), data, key, request.settings.call)
        floats = list(filter(eqx.is_inexact_array, jax.tree.leaves(result)))
        return request.selection(first_output(floats), token_weights)

    x1, x2 = inputs(request.rows), None if request.columns is None else inputs(request.columns)
    with adapter.explaining_failure(), jax.enable_x64(dtype == np.float64):
        output = jax.eval_shape(apply, leaves, x1)
    if request.kind != "nngp":
        check_output_count(output.size // request.rows.size)
    return kernels.empirical(
        apply,
        leaves,
        x1,
        x2,
        kind=request.kind,
        blocks=request.blocks,
        out=request.out,
        dtype=dtype,
        memory=request.memory,
    )
