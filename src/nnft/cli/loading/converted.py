"""A --net that is the user's own model: its network, and its data as that network takes them."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from nnft import nn
from nnft.cli.loading import model_inputs, user_model
from nnft.cli.options.data import FileOptions
from nnft.cli.options.network import ModelOptions
from nnft.cli.options.numbers import whole_numbers
from nnft.errors import InputError
from nnft.nn._convert.from_model import Conversion, convert
from nnft.nn._convert.sigmas import with_pooled_sigmas
from nnft.tables.reading import Dataset, load

_RANDOM_ROWS, _USUAL_TOKENS = 12, 16
_FRESH = "The model is initialised anew from its config: its trained weights are not read."


class ConvertedModel(NamedTuple):
    """A network, and what it takes to read files for it."""

    conversion: Conversion
    shape: tuple[int, ...]
    """That of one input of the model."""
    vocabulary: int | None
    padding: int | None

    def inputs(self, rows: Dataset, mask: Path | None = None) -> tuple[Dataset, nn.Inputs]:
        x, masks = rows.x, load(mask, shape=()).x if mask else None
        if self.vocabulary:
            x = model_inputs.checked_tokens(rows, self.shape[0], self.vocabulary)
            if masks is None and self.padding is not None and (x == self.padding).any():
                masks = x != self.padding
        if x.shape[1:] != self.shape:
            raise InputError(
                f"{rows.name} has inputs of shape {x.shape[1:]}, but the model takes {self.shape}."
            )
        x = self.conversion.inputs(x).astype(float)
        notes = [*rows.notes, *self.conversion.notes]
        return rows._replace(x=x, notes=notes), nn.Inputs(x, masks)

    def read(self, path: Path, **reading: Unpack[FileOptions]) -> tuple[Dataset, nn.Inputs]:
        return self.inputs(load(path, shape=() if self.vocabulary else self.shape, **reading))


def converted(
    name: str,
    options: ModelOptions,
    data: Path | None,
    input_shape: str | None,
    **reading: Unpack[FileOptions],
) -> tuple[ConvertedModel, Dataset]:
    """The model that `name` stands for, and the rows of `data` or else random ones."""
    shape, tokens = whole_numbers("--input-shape", input_shape), options.tokens
    from_hub = name.startswith("hf:")
    if shape and tokens:
        raise InputError("Give --input-shape for real inputs or --tokens for integers, not both.")
    if not (shape or tokens or data or from_hub):
        raise InputError("Say what the model takes, with --input-shape, --data or --tokens.")
    rows = load(data, shape=shape, **reading) if data or any(reading.values()) else None
    with redirect_stdout(sys.stderr):  # what the user's code prints must not spoil the JSON
        model = user_model.load(name, fresh=True).build(options.seed)
        if from_hub and not (shape or tokens):
            shape, tokens = user_model.usual_input(model, rows if data else None, _USUAL_TOKENS)
        vocabulary = user_model.vocabulary(model, tokens) if tokens else None
        padding = getattr(model.config, "pad_token_id", None) if from_hub and data else None
        if tokens and vocabulary:
            if not (rows and data):
                rows = model_inputs.token_batch(
                    None, _RANDOM_ROWS, tokens, vocabulary, options.seed
                )
            x = model_inputs.checked_tokens(rows, tokens, vocabulary)
        else:
            if not (rows and data):
                rows = model_inputs.real_batch(None, _RANDOM_ROWS, shape, options.seed)
            x = np.asarray(rows.x, float)
        example = {model.main_input_name: x} if from_hub else x
        if from_hub and data:
            example = user_model.as_batch(model, x)
        conversion = convert(model, example, options.mode)
    net = with_pooled_sigmas(conversion.net, conversion.arrangement.shape)
    conversion = conversion._replace(net=net)
    if from_hub:
        conversion.notes.insert(0, _FRESH)
    return ConvertedModel(conversion, x.shape[1:], vocabulary, padding), rows
