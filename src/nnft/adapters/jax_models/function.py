"""A plain JAX function with its parameters: (apply, params), which runs as apply(params, x)."""

import equinox as eqx
from jaxtyping import PRNGKeyArray, PyTree

from nnft.adapters.batch import arguments
from nnft.adapters.jax_models.adapter import JaxAdapter
from nnft.adapters.types import Call, Data, Model


class FunctionAdapter(JaxAdapter):
    framework = "JAX"

    @classmethod
    def names(cls, model: Model, part: object) -> list[str]:
        return []

    @property
    def parameters(self) -> PyTree:
        return eqx.filter(self.model[1], eqx.is_inexact_array)

    def rebuilt(self, parameters: PyTree) -> Model:
        return self.model[0], eqx.combine(parameters, self.model[1])

    def apply(self, parameters: PyTree, data: Data, key: PRNGKeyArray, call: Call | None) -> PyTree:
        function, parameters = model = self.rebuilt(parameters)
        if call:
            return call(model, data)
        args, kwargs = arguments(data)
        return function(parameters, *args, **kwargs)

    @property
    def recipe_code_parts(self) -> dict[str, str]:
        name = 'jax.tree_util.keystr(path, simple=True, separator=".")'
        return {"name": name, "apply": "params = jax.tree.map_with_path(repaired, params)"}

    @property
    def has_batch_norm(self) -> bool:
        return False
