"""A user's model: a name in a Python file, or a Hugging Face model."""

import inspect
from typing import Any, NamedTuple

import numpy as np

from nnft.adapters.adapter import Settings
from nnft.adapters.batch import Batch
from nnft.adapters.frameworks import adapt, adapter_type, built
from nnft.adapters.types import Model
from nnft.cli.loading import user_code
from nnft.cli.loading.hub import hub_model
from nnft.errors import InputError
from nnft.tables.reading import Dataset

_USUAL_TOKENS = 64


class ModelSource(NamedTuple):
    """What the command's MODEL argument names."""

    name: str
    make: Model
    """A factory, or a model that is already built."""

    def build(self, seed: int, *width: int) -> Model:
        if not width and (_is_model(self.make) or not callable(self.make)):
            return self.make
        with user_code.reporting(self.name):
            return built(self.make, seed, *width)


def load(text: str, fresh: bool) -> ModelSource:
    if text.startswith("hf:"):
        return ModelSource(text, lambda: hub_model(text.removeprefix("hf:"), fresh))
    advice = (
        " It may also be hf:NAME. Checkpoint files are never unpickled; write a function that "
        "builds the model and loads its weights."
    )
    return ModelSource(text, named("MODEL", text, advice))


def named(what: str, text: str, advice: str = "") -> Any:
    """The object that FILE.py:NAME stands for."""
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InputError(f"{what} must be FILE.py:NAME, but got {text!r}.{advice}")
    return user_code.load(file, name)


def _is_model(candidate: object) -> bool:
    try:
        return bool(adapter_type(candidate))
    except InputError:
        return False


def usual_input(
    model: Model, rows: Dataset | None, tokens: int = _USUAL_TOKENS
) -> tuple[tuple[int, ...], int | None]:
    """The shape of one input of a Hugging Face model, or its number of tokens."""
    config = model.config
    if model.main_input_name == "input_ids":
        most = getattr(config, "max_position_embeddings", None) or tokens
        return (), rows.x.shape[1] if rows else min(tokens, most)
    if rows:
        return (), None
    if model.main_input_name == "pixel_values":
        size = np.broadcast_to(getattr(config, "image_size", 224), 2).tolist()
        return (getattr(config, "num_channels", 3), *size), None
    raise InputError(f"This model takes {model.main_input_name}. Give --input-shape or --data.")


def as_batch(model: Model, x: np.ndarray) -> dict[str, np.ndarray]:
    """The keywords of a Hugging Face model."""
    batch = {model.main_input_name: x}
    padding = getattr(model.config, "pad_token_id", None)
    if model.main_input_name == "input_ids" and padding is not None:
        batch["attention_mask"] = (x != padding).astype(np.int64)
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        batch["decoder_input_ids"] = x if x.dtype.kind == "i" else np.ones((len(x), 4), np.int64)
    return batch


def vocabulary(model: Model, length: int) -> int:
    """The rows of the first table that tokens look up."""
    if size := getattr(getattr(model, "config", None), "vocab_size", None):
        return size
    batch = Batch.of(np.ones((2, length), np.int64))
    adapter = adapt(model, batch, Settings())
    for op in adapter.tape.ops:
        if op.kind == "lookup":
            return len(adapter.read(op.parameters[0]))
    raise InputError("The model has no embedding table to take a size from. Give --vocabulary.")
