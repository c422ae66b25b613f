"""The adapter that fits a model. Frameworks load only once a model of theirs is seen."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from nnft.adapters.adapter import Adapter, Settings
from nnft.adapters.batch import Batch
from nnft.adapters.types import Model, Seed
from nnft.errors import InputError

OPTIONAL = ("torch", "flax", "transformers")


def need(package: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in OPTIONAL:
            raise
        raise InputError(
            f"This needs {missing}, which is not installed. Run: pip install {missing}"
        ) from None


def adapter_type(model: Model) -> type[Adapter]:
    """The adapter class for this model's framework."""
    module = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    if _is_module_of("torch.nn", model):
        return import_module("nnft.adapters.torch_models.adapter").TorchAdapter
    if _is_module_of("flax.linen", module):
        return import_module("nnft.adapters.jax_models.linen").LinenAdapter
    if _is_module_of("flax.nnx", model):
        return import_module("nnft.adapters.jax_models.nnx").NnxAdapter
    if isinstance(module, eqx.Module):
        return import_module("nnft.adapters.jax_models.equinox").EquinoxAdapter
    is_module = _is_module_of("torch.nn", module) or _is_module_of("flax.nnx", module)
    if module is not model and callable(module) and not (is_module or isinstance(module, type)):
        return import_module("nnft.adapters.jax_models.function").FunctionAdapter
    given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise InputError(
        f"`model` must be a PyTorch, Flax or Equinox model, but got {given}. Pass a built model; "
        "for Flax linen, (module, variables); for Equinox with state, (model, state); "
        "for a JAX function, (apply, params)."
    )


def built(make: Callable[..., Model], seed: Seed, *args: int) -> Model:
    """A fresh model from `make(*args)`, which may take a `key`, `rngs` or `seed` as well.

    `seed` is an integer or, for a factory that takes a key, a JAX key.
    """
    source = randomness(make, len(args))
    if source in ("key", "rngs"):
        key = as_key(seed)
        if source == "rngs":
            return make(*args, rngs=need("flax.nnx").Rngs(key))
        remaining = list(inspect.signature(make).parameters)[len(args) :]
        return make(*args, key=key) if "key" in remaining else make(*args, key)
    keywords = {"seed": seed % 2**32} if source else {}
    if "torch" not in sys.modules or not isinstance(seed, int):
        return make(*args, **keywords)
    with import_module("nnft.adapters.torch_models.global_state").seeded(seed):
        return make(*args, **keywords)


def as_key(seed: Seed) -> PRNGKeyArray:
    """A JAX key. Without float64 switched on, JAX takes only 32 bits of an integer."""
    return jax.random.key(seed % 2**32) if isinstance(seed, int) else seed


def randomness(make: Callable[..., Model], given: int = 0) -> str | None:
    """What a factory takes after its first `given` arguments: "key", "rngs", "seed" or nothing."""
    if not callable(make) or _is_module_of("torch.nn", make) or isinstance(make, eqx.Module):
        raise InputError(
            f"`make` must be a function that builds a new model, but got {type(make).__name__}."
        )
    parameters = list(inspect.signature(make).parameters.values())
    required = [
        p.name
        for p in parameters[given:]
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    named = [p.name for p in parameters[given:] if p.name in ("key", "rngs", "seed")]
    if required in ([], named[:1]) and len(parameters) >= given:
        return named[0] if named else None
    if required in (["rng"], ["k"], ["prng"]):
        return "key"
    first = "the width, and then " if given else ""
    raise InputError(
        f"The factory takes ({', '.join(p.name for p in parameters)}), but it will be given "
        f"{first}at most a `key`, `rngs` or `seed`. Wrap it in a function."
    )


def adapt(model: Model, batch: Batch, settings: Settings) -> Adapter:
    """The model and the batch, behind the interface that all frameworks share."""
    return adapter_type(model)(model, batch, settings)


def _is_module_of(package: str, model: Model) -> bool:
    return package in sys.modules and isinstance(model, sys.modules[package].Module)
