"""The options that describe a network, and the network that they give."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from nnft.errors import InputError, NoCriticalPointError

if TYPE_CHECKING:
    from nnft import nn

DEFAULT_ACTIVATION, DEFAULT_DEPTH, DEFAULT_WIDTH = "tanh", 20, 256
_MOST_SPEC_BYTES = 10_000_000


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


def _standard_deviation(value: float | None) -> float | None:
    if value is not None and not 1e-6 <= value <= 1e3:
        raise typer.BadParameter(f"{value} is not a standard deviation between 1e-06 and 1000.")
    return value


Activation = Annotated[
    str | None,
    typer.Option(
        help="relu, leaky_relu, abs, sign, erf, gelu, sin, cos, tanh, sigmoid, softplus, silu, "
        f"linear, or another from docs/networks.md.  [default: {DEFAULT_ACTIVATION}]"
    ),
]
Slope = Annotated[
    float | None,
    typer.Option(callback=_finite, help="The negative slope of leaky_relu.  [default: 0.01]"),
]
Depth = Annotated[
    int | None, typer.Option(min=1, max=10_000, help=f"Hidden layers.  [default: {DEFAULT_DEPTH}]")
]
Width = Annotated[
    int | None, typer.Option(min=1, max=10**9, help=f"Units in each.  [default: {DEFAULT_WIDTH}]")
]
SigmaW = Annotated[
    float | None,
    typer.Option(
        callback=_standard_deviation,
        help="Weight standard deviation × √fan_in.  [default: critical]",
    ),
]
SigmaB = Annotated[
    float | None,
    typer.Option(
        min=0, max=1e3, callback=_finite, help="Bias standard deviation.  [default: critical]"
    ),
]
Net = Annotated[
    str | None,
    typer.Option(
        metavar="NET",
        help="In place of the options above: a JSON spec; FILE.py:NAME, a model or a function that "
        "builds one, whose file is RUN; or hf:NAME, a Hugging Face architecture.",
    ),
]
Tokens = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=10**6,
        metavar="LENGTH",
        help="A --net model takes this many token numbers: random, or the start of each row of "
        "--data.  [default for hf: 16]",
    ),
]
Mode = Annotated[
    Literal["train", "eval"] | None,
    typer.Option(help="That of a --net model.  [default: train, where that converts]"),
]


class ModelOptions(NamedTuple):
    """How to build and convert a --net that is a model."""

    tokens: int | None
    mode: str | None
    seed: int


class MlpOptions(NamedTuple):
    activation: str | None
    slope: float | None
    depth: int | None
    width: int | None
    sigma_w: float | None
    sigma_b: float | None


def names_model(net: str | None) -> bool:
    """Whether --net is hf:NAME or a Python file, and no spec."""
    if net is None or (Path(net).is_file() and not net.endswith(".py")):
        return False
    return net.startswith("hf:") or net.endswith(".py") or ".py:" in net


def spec_file(net: str | None) -> Path | None:
    if net is None or names_model(net):
        return None
    if not Path(net).is_file():
        raise InputError(f"--net {net} is no file. It takes SPEC.json, FILE.py:NAME or hf:NAME.")
    return Path(net)


def chosen_network(spec: Path | None, mlp: MlpOptions) -> "nn.Sequential":
    """The network of the spec file if there is one, or else the MLP of the other options."""
    from nnft import nn

    activation, slope, depth, width, sigma_w, sigma_b = mlp
    if spec is not None:
        layers = _read_spec(spec)
        try:
            return nn.from_spec(layers)
        except InputError as error:
            raise InputError(f"{spec}: {error}") from None
    if slope is not None and activation != "leaky_relu":
        raise InputError("--slope needs --activation leaky_relu.")
    phi = nn.LeakyRelu(slope) if slope is not None else activation or DEFAULT_ACTIVATION
    try:
        return nn.mlp([width or DEFAULT_WIDTH] * (depth or DEFAULT_DEPTH), phi, sigma_w, sigma_b)
    except NoCriticalPointError as error:
        raise InputError(f"{error} The options are --sigma-w and --sigma-b.") from None


def _read_spec(path: Path) -> object:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_SPEC_BYTES + 1)
        if len(text) > _MOST_SPEC_BYTES:
            raise ValueError("it is larger than 10 MB. Shorten it with layers of type repeat")
        return json.loads(text, object_pairs_hook=_without_repeated_keys)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from None


def _without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A JSON object. Left to itself, `json` would keep the last value of a repeated key."""
    if len(found := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} stands twice in one object. Remove one")
    return found
