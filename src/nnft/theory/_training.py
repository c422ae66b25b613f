"""Training as a deformation of the ensemble: `train` and the prediction that it is set against."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnft import _checks, kernels, nn, sampling
from nnft._checks import DEFAULT_MEMORY, Memory
from nnft.errors import InputError, NumericalError
from nnft.theory._descent import Data, Descent, Record, advance_all, start_all
from nnft.theory._kernel_limit import kernel_limit
from nnft.theory._trained import Training

PARAMETERIZATIONS = ("ntk", "standard", "mup")
_FEWEST_NETWORKS, _MOST_BY_DEFAULT = 8, 256
_DEFAULT_WORK = 5e10
"""Parameters times rows times steps times networks."""
_RECORDED, _PROBES, _CHECKPOINTS = 64, 4, 13
_NUMBERS_AT_ONCE = {"cpu": 2**18, "accelerator": 2**27}
_LIVE_COPIES = 6


def train(
    net: nn.Sequential,
    x: ArrayLike | nn.Inputs,
    y: ArrayLike,
    x_test: ArrayLike | nn.Inputs | None = None,
    y_test: ArrayLike | None = None,
    *,
    optimizer: Any = None,
    learning_rate: float | None = None,
    steps: int | Sequence[int] = 256,
    networks: int | None = None,
    parameterization: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    dtype: DTypeLike = "float64",
    memory: Memory = DEFAULT_MEMORY,
) -> Training:
    """Train independent networks on half the mean over inputs of |f(x) − y|². See `Training`.

    Args:
        net: Any network that ends in a Dense layer with one unit for each column of `y`.
        x: The training inputs.
        y: Their targets, of shape (P,) or (P, outputs). Give classes as one-hot rows or as ±1.
        x_test: Inputs that are not trained on.
        y_test: Their targets.
        optimizer: Any optax optimiser. Left out, it is plain gradient descent.
        learning_rate: A factor on the optimiser's updates. For plain gradient descent the default
            is one that is safely stable at initialisation, and otherwise it is 1.
        steps: How long to train, or a list of the steps at which to record.
        networks: The size of the ensemble. By default from 8 to 256, the more the cheaper they are.
        parameterization: "ntk", "standard" or "mup" (maximal update). By default, the layers' own.
        batch_size: Rows in each step, drawn for each network with replacement. By default, all.
        seed: Network i depends only on the seed and on i.
        dtype: The precision of training.
        memory: The budget for working memory.
    """
    net, seed = _reparameterised(nn.as_network(net), parameterization), _checks.seed(seed)
    data, times = _data(net, x, y, x_test, y_test, dtype), _checkpoints(steps)
    if batch_size is not None:
        batch_size = _checks.integer("batch_size", batch_size, 1, len(data.x))
    if networks is None:
        rows = (batch_size or len(data.x)) * math.prod(data.x.shape[1:-1])
        work = net.parameter_count(data.x.shape[1:]) * (rows + 32) * (times[-1] + 1.0)
        networks = 2 ** int(
            np.log2(np.clip(_DEFAULT_WORK / work, _FEWEST_NETWORKS, _MOST_BY_DEFAULT))
        )
    networks = _checks.integer("networks", networks, _FEWEST_NETWORKS, 10**7)
    if optimizer is not None:
        optimizer = _checked_optimizer(optimizer)
    at_once, workers = _plan(net, data, networks, len(times), memory)
    if learning_rate is None:
        learning_rate = 1.0 if optimizer else _safe_rate(net, data.x, seed)
    rate, maximal = _checks.real("learning_rate", learning_rate, 0), parameterization == "mup"
    descent = Descent(
        net, optimizer, np.asarray(rate, data.y.dtype), maximal, batch_size, _RECORDED, _PROBES
    )

    def job(chunk: int) -> list[Record]:
        on_device = jax.device_put(data)
        numbers = np.arange(chunk * at_once, (chunk + 1) * at_once)
        states, records = start_all(descent, np.asarray(seed), numbers, on_device), []
        for time, more in zip(times, np.diff(times, prepend=0), strict=True):
            states, record = advance_all(descent, states, on_device, np.asarray(more))
            records.append(jax.tree.map(np.asarray, record))
            _check_stable(records, time, rate)
        return jax.tree.map(lambda *leaves: np.stack(leaves, 1), *records)

    chunks = sampling.run(job, -(-networks // at_once), "Training", most_workers=workers)
    records = jax.tree.map(lambda *parts: np.concatenate(parts)[:networks], *chunks)
    prediction, note = kernel_limit(descent, data, times, memory)
    return Training(
        steps=times,
        learning_rate=rate,
        parameterization=parameterization or net.layers[-1].parameterization,  # type: ignore[attr-defined]
        depth=_depth(net, data.x.shape[1:]),
        classifies=_classifies(data.y),
        has_test=x_test is not None,
        prediction=prediction,
        prediction_note=note,
        records=records,
        seed=seed,
    )


def _depth(net: nn.Sequential, shape: tuple[int, ...]) -> int:
    each = zip(net.layers, net.shapes(shape), strict=False)
    return sum(layer.parameter_count(before) > 0 for layer, before in each) - 1


def _reparameterised(net: nn.Sequential, parameterization: str | None) -> nn.Sequential:
    if len(net.layers) < 2 or not isinstance(net.layers[-1], nn.Dense):
        raise InputError("Training needs hidden layers, and a Dense layer last as the read-out.")
    if parameterization is None:
        return net
    standard = _checks.choice("parameterization", parameterization, PARAMETERIZATIONS) == "standard"

    fixed = nn.Attention | nn.Recurrent | nn.Lstm | nn.Gru
    if standard and any(isinstance(layer, fixed) for layer in net.walk()):
        raise InputError(
            "Attention and recurrent layers have no standard parameterisation. Use 'ntk' or 'mup'."
        )

    def has_setting(part: Any) -> bool:
        return isinstance(part, nn.Layer) and hasattr(part, "parameterization")

    def converted(part: Any) -> Any:
        name = "standard" if standard else "ntk"
        return nn.replaced(part, parameterization=name) if has_setting(part) else part

    return jax.tree.map(converted, net, is_leaf=has_setting)


def _data(net: nn.Sequential, x: Any, y: Any, x_test: Any, y_test: Any, dtype: DTypeLike) -> Data:
    if (x_test is None) != (y_test is None):
        raise InputError("Give both `x_test` and `y_test`, or neither.")
    parts: list[Any] = []
    test = (x, y) if x_test is None else (x_test, y_test)
    for suffix, (inputs, targets) in ("", (x, y)), ("_test", test):
        inputs = nn.checked_inputs(f"x{suffix}", inputs, dtype)
        net.check_shape(f"x{suffix}", inputs.shape)
        targets = np.asarray(targets)
        targets = _checks.inputs(
            f"y{suffix}", targets[:, None] if targets.ndim == 1 else targets, dtype
        )
        wanted = len(inputs), math.prod(net.output_shape(inputs.shape[1:]))
        if targets.shape != wanted:
            raise InputError(
                f"`y{suffix}` must have shape {wanted}, one row for each input and one column for "
                f"each output, but has shape {targets.shape}. Set the outputs with "
                "nn.mlp(…, outputs=…)."
            )
        parts += [inputs, targets]
    if parts[0].shape[1:] != parts[2].shape[1:]:
        raise InputError(f"Inputs have shape {parts[0].shape[1:]} in `x`, but not in `x_test`.")
    return Data(*parts)


def _checkpoints(steps: int | Sequence[int]) -> np.ndarray:
    if np.ndim(steps) == 0:
        last = _checks.integer("steps", steps, 1, 10**9)
        return np.union1d(0, np.geomspace(1, last, _CHECKPOINTS).round()).astype(int)
    return np.union1d(0, [_checks.integer("steps", s, 0, 10**9) for s in np.ravel(steps)]).astype(
        int
    )


def _checked_optimizer(optimizer: Any) -> Any:
    if not (callable(getattr(optimizer, "init", None)) and hasattr(optimizer, "update")):
        raise InputError(
            f"`optimizer` must be an optax optimiser such as optax.adam(1e-3), not {optimizer!r}."
        )
    return optimizer


def _plan(
    net: nn.Sequential, data: Data, networks: int, checkpoints: int, memory: Memory
) -> tuple[int, int]:
    """How many networks one job trains, and how many jobs may run at once."""
    shape, rows = data.x.shape[1:], max(len(data.x), len(data.x_test))
    parameters = net.parameter_count(shape)
    units = rows * max(map(math.prod, net.shapes(shape))) * sum(1 for _ in net.walk())
    size = data.y.itemsize * (_LIVE_COPIES + _PROBES) * (parameters + units)
    _checks.within_budget("Training one network", size, memory, "Use fewer rows or less width")
    kept = 24 * networks * checkpoints * _RECORDED * data.y.shape[1]
    _checks.within_ram("Keeping the outputs", kept, "Use fewer `networks` or `steps`")
    room = _checks.memory_bytes(memory) // size
    at_once = np.clip(_NUMBERS_AT_ONCE[sampling.device_kind()] // (parameters + units), 1, 32)
    at_once = 2 ** int(np.log2(min(at_once, room, networks // 2)))
    return at_once, room // at_once


def _safe_rate(net: nn.Sequential, x: nn.Inputs, seed: int) -> float:
    """Half the largest stable rate on a few rows, in the worst of a few networks."""
    few = x[np.linspace(0, len(x) - 1, min(len(x), 8)).astype(int)]
    ntk = kernels.sample(net, few, 32, seed, method="weights").ntk
    largest = np.linalg.eigvalsh(ntk).max() / len(few)
    if largest <= 0:
        raise InputError("The output has no gradient at these inputs, so it cannot be trained.")
    return float(f"{1 / largest:.2g}")


def _check_stable(records: list[Record], time: int, rate: float) -> None:
    first, last = (record.errors[:, 0, 0] for record in (records[0], records[-1]))
    finite = all(np.isfinite(part).all() for part in records[-1])
    if not finite or last.max() > 1e6 * first.max():
        remedy = (
            f"Lower the learning rate from {rate:g}." if time else "Lower sigma_w or the depth."
        )
        raise NumericalError(f"A network's output diverged by step {time:,}. {remedy}")


def _classifies(y: np.ndarray) -> bool:
    values = np.unique(y)
    one_hot = y.shape[1] > 1 and ((y == values[-1]).sum(1) == 1).all()
    return len(values) == 2 and bool(one_hot or (y.shape[1] == 1 and values[0] == -values[1]))
