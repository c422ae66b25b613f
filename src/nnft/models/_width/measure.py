"""`models.check_width`: train models of several widths briefly, and measure their activations."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nnft import _checks, _seeds
from nnft.adapters.adapter import Adapter, Settings, explaining
from nnft.adapters.batch import Batch, to_numpy
from nnft.adapters.frameworks import adapt, built
from nnft.adapters.graph import Graph
from nnft.adapters.objective import Targets
from nnft.adapters.types import Call, Data, Model, Tensor
from nnft.errors import InputError
from nnft.jobs.progress import progress_bar
from nnft.models._audit.audited_model import mean_square
from nnft.models._propagation.attention import FUSED, find_attentions, fused_scores
from nnft.models._propagation.blocks import Parts, find_stack
from nnft.models._propagation.token_view import TokenView
from nnft.models._width.result import OUTPUT, SCORES, STAGES, WidthCheck
from nnft.models._width.verdict import judge_scaling

_IGNORED = -100
"""The class that marks a target to leave out, as in PyTorch and Hugging Face."""
_RATES = {"adam": 1e-3, "sgd": 0.1}


class _Measured(NamedTuple):
    """One model's activations, before and after training."""

    blocks: list[str]
    parameter_count: int
    sizes: Float[np.ndarray, "stages blocks"]


class _Signal(NamedTuple):
    """A value, and how to take the mean square of such values without their padding."""

    value: np.ndarray
    mean_square: Callable[[np.ndarray], float]


def check_width(
    make: Callable[..., Model],
    batch: Data,
    targets: Tensor | None = None,
    *,
    widths: Sequence[int] = (64, 128, 256, 512),
    steps: int = 3,
    optimizer: str | Callable[[Model, int], object] = "adam",
    learning_rate: float | None = None,
    seeds: int = 5,
    tolerance: float = 0.25,
    blocks: str | Sequence[str] | None = None,
    mode: str = "train",
    mask: Tensor | None = None,
    call: Call | None = None,
    seed: int = 0,
) -> WidthCheck:
    """Check that activations keep their size as a model gets wider, before and after training.

    A block fails if its activations or their change grow faster than width^tolerance, or if its
    activations shrink faster than that. The output may shrink at the start, as it does under μP,
    but its change may not. A hidden block's change may shrink as width^−½, as in the lazy regime.

    Args:
        make: `make(width)` builds a model. It may take a `key` or `rngs` as well; see `Factory`.
        batch: As for `check`. It serves for training and for measuring.
        targets: Class numbers for cross-entropy, or floats of the output's shape for half the
            squared error. The class −100 is left out. By default, random signs.
        optimizer: "adam", "sgd", or `optimizer(model, width)`, which returns a PyTorch optimiser
            or an optax transformation, for learning rates that depend on the width. It is
            given the closure, or the `value`, `grad` and `value_fn`, that it may need.
        learning_rate: For "adam" (0.001 by default) or "sgd" (0.1).
        seeds: The models at each width. The errors come from their spread.
        tolerance: The largest exponent that counts as zero.

    The other arguments are those of `check`.

    Returns:
        The `verdict`, and each block's `exponents` with their errors. Print it for a table.

    Examples:
        With one learning rate for all widths, Adam moves a wide model's output further:

        >>> import torch
        >>> from nnft import models
        >>> def make(width):
        ...     return torch.nn.Sequential(
        ...         torch.nn.Linear(8, width), torch.nn.ReLU(), torch.nn.Linear(width, 2)
        ...     )
        >>> batch = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
        >>> scaling = models.check_width(make, batch, widths=(32, 512))
        >>> dict(zip(scaling.blocks, scaling.outcomes))
        {'0': 'pass', '(output)': 'fail'}
    """
    given = _checks.array("widths", widths).ravel()
    widths = sorted({_checks.integer("widths", width, 1, 10**6) for width in given.tolist()})
    if len(widths) < 2:
        raise InputError("`widths` must hold at least two different widths.")
    steps = _checks.integer("steps", steps, 1, 10**6)
    seeds = _checks.integer("seeds", seeds, 2, 10_000)
    tolerance, inputs = _checks.real("tolerance", tolerance, 0, 1), Batch.of(batch, mask)
    settings = Settings.of(mode, call, seed)
    if callable(optimizer) and learning_rate is not None:
        raise InputError("Set the learning rate inside `optimizer`, and leave `learning_rate` out.")
    if not callable(optimizer):
        default = _RATES[_checks.choice("optimizer", optimizer, _RATES)]
        rate = _checks.real("learning_rate", default if learning_rate is None else learning_rate, 0)
    model_seeds = _seeds.spawn(settings.seed, count=seeds * len(widths))

    def one_model(chunk: int) -> _Measured:
        width, model_seed = widths[chunk % len(widths)], int(model_seeds[chunk])
        model = built(make, model_seed, width)
        # Dropout must not reuse the numbers that made the weights.
        adapter = adapt(model, inputs, settings._replace(seed=model_seed ^ 1))
        size = adapter.parameter_count
        before = _activations(adapter, blocks)
        wanted = _targets(targets, tuple(adapter.output().shape), settings.seed)
        if callable(optimizer):
            with explaining("`optimizer(model, width)`"):
                chosen = optimizer(model, width)
        else:
            chosen = adapter.optimizer(optimizer, rate)
        trained = adapter.with_model(adapter.after_steps(chosen, steps, wanted).model)
        after = _activations(trained, blocks)
        squares = [
            [square(value) for value in (old, new, new - old)]
            for (old, square), (new, _) in zip(before.values(), after.values(), strict=True)
        ]
        return _Measured(list(before), size, np.sqrt(squares).T)

    results = []
    with np.errstate(all="ignore"), progress_bar("Widths", len(model_seeds)) as advance:
        for chunk in range(len(model_seeds)):  # not sampling.run, whose jobs switch JAX to float64
            results.append(one_model(chunk))
            advance()
    names, counts, found = zip(*results, strict=True)
    if any(other != names[0] for other in names):
        raise InputError("The factory's blocks differ between widths. Vary only the width.")
    if len(set(counts)) == 1:
        raise InputError("The factory ignores its width: all its models have the same size.")
    sizes = np.reshape(found, (seeds, len(widths), len(STAGES), -1)).transpose(0, 2, 3, 1)
    return judge_scaling(np.array(widths), names[0], sizes, steps, tolerance)


def _activations(adapter: Adapter, blocks: Parts | None) -> dict[str, _Signal]:
    """Each block's output, any attention scores, and the model's output with its multiplier."""
    stack, ops = find_stack(adapter, blocks, whole=True), adapter.tape.ops
    ends = {block.name: block.end for block in stack.blocks}
    output = next((n for n in adapter.tape.outputs if ops[n].floating and ops[n].shape), None)
    if output is not None:
        # Sizes, not shapes: under vmap the last product may be the output transposed.
        if ops[output].size == ops[stack.blocks[-1].end].size and not stack.blocks[-1].joins:
            ends.popitem()
        ends[OUTPUT] = output
    products = [
        number for number in find_attentions(stack.graph).values() if not ops[number].weights
    ]
    needed = {number: _values_for_scores(stack.graph, number) for number in products}
    recording = adapter.run({*ends.values(), *chain.from_iterable(needed.values())})
    signals = {
        name: _Signal(np.array(recording.value(number)), TokenView(adapter, number).mean_square)
        for name, number in ends.items()
    }
    scores = []
    for product, numbers in needed.items():
        values = [recording.value(number) for number in numbers]
        is_fused = ops[product].name == FUSED
        scores.append(fused_scores(ops[product], *values) if is_fused else values[0])
    if scores:
        signals[SCORES] = _Signal(np.concatenate(scores, axis=None), mean_square)
    return dict(sorted(signals.items(), key=lambda item: item[0] == OUTPUT))


def _values_for_scores(graph: Graph, product: int) -> tuple[int, ...]:
    """An attention's scaled scores or, if it is fused and hides them, its queries and keys."""
    op = graph.ops[product]
    return op.inputs[:2] if op.name == FUSED else (graph.after_multiplier(product),)


def _targets(targets: Tensor | None, shape: tuple[int, ...], seed: int) -> Targets:
    if targets is None:
        targets = _seeds.generator(seed).choice([-1.0, 1.0], shape)
    targets = to_numpy(targets) if hasattr(targets, "shape") else targets
    _checks.array("targets", targets)
    targets = np.asarray(targets)
    if targets.dtype.kind in "iu" and targets.shape == shape[:-1] and shape[-1] > 1:
        real = targets[targets != _IGNORED]
        if not real.size or real.min() < 0 or real.max() >= shape[-1]:
            raise InputError(
                f"`targets` must be class numbers from 0 to {shape[-1] - 1}, with {_IGNORED} for "
                "those to leave out."
            )
        return Targets(targets[..., None] == np.arange(shape[-1]), classes=True)
    if targets.shape not in (shape, shape[:-1] if shape[-1] == 1 else shape):
        raise InputError(
            f"`targets` has shape {targets.shape}, but the output has shape {shape}. Give floats "
            f"of that shape, or class numbers of shape {shape[:-1]}."
        )
    return Targets(targets.reshape(shape), classes=False)
