"""A network as an MLP, for the calls whose theory needs one."""

import numpy as np
from numpy.typing import ArrayLike

from nnft import _checks, nn
from nnft.errors import NoTheoryError, NumericalError
from nnft.nn._inputs import check_rows
from nnft.nn._mlp import Mlp, MlpChannel, as_mlp
from nnft.nn._protocols.fluctuation import map_channel
from nnft.nn._sequential import as_network

MEASURE_INSTEAD = "nnft.measure samples any network."


def checked_mlp(net: nn.Sequential) -> Mlp:
    """The network as an MLP with Gaussian weights, or an error that names the layer in the way."""
    if (mlp := gaussian_mlp(net)) is not None:
        return mlp
    net, channel = as_network(net), MlpChannel()
    for index, layer in enumerate(net.layers):
        try:
            channel = map_channel(layer, channel)
            if index == len(net.layers) - 1:
                channel.as_mlp()
        except NoTheoryError as error:
            raise NoTheoryError(f"{net.blame(index, error)} {MEASURE_INSTEAD}") from None
        if channel.last is not None and channel.last.weights != "gaussian":
            culprit = net.describe(index)
            break
    else:
        culprit = "A part of one layer"
    raise NoTheoryError(
        f"{culprit} has weights that are not Gaussian, which this call does not cover. Use "
        "theory.corrections or nnft.measure."
    )


def gaussian_mlp(net: nn.Sequential) -> Mlp | None:
    """The same, with None in place of the error."""
    net = as_network(net)
    _checks.concrete("net", net)
    mlp = as_mlp(net.layers)
    return mlp if mlp is not None and mlp.gaussian else None


def embedded(first: nn.Dense, x: ArrayLike) -> np.ndarray:
    """Rows whose inner products are the first layer's covariance."""
    x = _checks.inputs("x", x)
    check_rows("x", x.shape)
    rows = first.embed(x)
    if np.abs(rows).max() > 1e100:
        raise NumericalError("The first layer's variance overflows. Scale the inputs down.")
    return rows
