"""A repair as a list of changes to parameters, which needs no data to be applied again."""

import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from nnft import _checks, _terminal, adapters, sampling
from nnft.adapters import Adapter, Batch, Settings, Weight
from nnft.errors import InputError
from nnft.models import _text

_LARGEST_ON_ONE_THREAD = 10**6


class Draw(NamedTuple):
    """A random orthogonal matrix, with entries of mean square 1/fan_in."""

    weight: Weight
    paired_outputs: bool = False
    paired_inputs: bool = False
    """Units 2k and 2k + 1 have opposite weights. φ(z) − φ(−z) = z then makes ReLU start linear."""
    centred: bool = False
    """A convolution that starts with only its centre tap."""

    def __call__(self, generator: np.random.Generator) -> np.ndarray:
        outputs, inputs, taps = self.weight.sizes
        rows, columns = outputs >> self.paired_outputs, inputs >> self.paired_inputs
        if self.centred:
            matrix = _orthogonal(generator, rows, columns)[..., None] * np.eye(taps)[taps // 2]
        else:
            matrix = _orthogonal(generator, rows, columns * taps).reshape(rows, columns, taps)
        if self.paired_outputs:
            matrix = np.stack([matrix, -matrix], 1).reshape(outputs, columns, taps)
        if self.paired_inputs:
            matrix = np.stack([matrix, -matrix], 2).reshape(outputs, inputs, taps)
        return self.weight.stored(matrix * math.sqrt(outputs / (matrix**2).sum()))

    def __str__(self) -> str:
        form = {
            (False, False): "orthogonal",
            (True, True): "kron(U, [[1, -1], [-1, 1]])",
            (True, False): "kron(U, [[1], [-1]])",
            (False, True): "kron(U, [[1, -1]])",
        }[self.paired_outputs, self.paired_inputs]
        return form + " at the centre tap, zero at the others" * self.centred


def _orthogonal(generator: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    normal = generator.standard_normal((max(rows, columns), min(rows, columns)))
    # For all but large matrices, BLAS's threads spend their time waiting for one another.
    with sampling.one_blas_thread() if normal.size <= _LARGEST_ON_ONE_THREAD else nullcontext():
        q, r = np.linalg.qr(normal)
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return np.ascontiguousarray(q if rows >= columns else q.T)


class Change(NamedTuple):
    start: Draw | Literal["keep", "shuffle"]
    """New values, the old ones, or the old ones in a random order."""
    factor: float = 1.0

    def alters(self, array: np.ndarray) -> bool:
        return self.start != "keep" or (self.factor != 1 and bool(array.any()))

    def describe(self, factors: list[float]) -> str:
        low, high = f"{min(factors):.3g}", f"{max(factors):.3g}"
        size = low
        if low != high:
            size = f"{math.exp(np.log(factors).mean()):.3g} (from {low} to {high})"
        if isinstance(self.start, Draw):
            return f"{self.start}, with σw = {size}"
        if self.start == "shuffle":
            return "draw each one afresh" + f", and multiply by {size}" * (size != "1")
        return f"multiply by {size}" if self.factor else "set to zero"


@dataclass(frozen=True, repr=False)
class Recipe:
    """What a repair did to each parameter. Print it, or apply it to a fresh model."""

    changes: dict[str, Change]

    def __bool__(self) -> bool:
        return bool(self.changes)

    def steps(self) -> list[str]:
        """One line for each group of parameters that are treated alike."""
        groups: dict[tuple[str, str, bool], list[str]] = {}
        for name, change in self.changes.items():
            family = re.sub(r"\d+", "*", name) if change.factor else ""
            groups.setdefault((family, str(change.start), not change.factor), []).append(name)
        lines = []
        for names in groups.values():
            factors = [self.changes[name].factor for name in names]
            # The first and last of a family are often special: an input layer, a read-out.
            usual = factors[1:-1] or factors[:1]
            odd = [i for i in dict.fromkeys((0, len(names) - 1)) if _far(factors[i], usual)]
            parts = [[i] for i in odd] + [[i for i in range(len(names)) if i not in odd]]
            for part in sorted(filter(None, parts)):
                action = self.changes[names[part[0]]].describe([factors[i] for i in part])
                lines.append(f"{_text.shortened([names[i] for i in part])}: {action}")
        if any("σw" in line for line in lines):
            lines.append("Scale each matrix so that its entries' mean square is σw²/fan_in.")
        if any("kron" in line for line in lines):
            lines.append("U is random and orthogonal, and these matrices are (outputs, inputs).")
        return lines

    def drawn(self, read: Callable[[str], np.ndarray], seed: int) -> dict[str, np.ndarray]:
        """The parameters that get new values, before they are scaled."""
        generator, arrays = np.random.default_rng(seed), {}
        for name, (start, _) in self.changes.items():
            old = read(name)
            if isinstance(start, Draw):
                if old.shape != start.weight.shape:
                    raise KeyError(name)
                arrays[name] = start(generator)
            elif start == "shuffle":
                arrays[name] = generator.permutation(old.ravel()).reshape(old.shape)
        return arrays

    def written(self, adapter: Adapter, drawn: dict[str, np.ndarray]) -> Any:
        """A copy of the adapter's model with these changes, given the result of `drawn`."""
        starts = {
            name: drawn[name] if name in drawn else adapter.read(name) for name in self.changes
        }
        return adapter.written(
            {n: np.asarray(a * self.changes[n].factor) for n, a in starts.items()}
        )

    def apply(self, model: Any, seed: int = 0) -> Any:
        """A repaired copy of another model with the same architecture and initialisation."""
        adapter = adapters.adapt(model, Batch((), 0, None), Settings())
        try:
            return self.written(adapter, self.drawn(adapter.read, _checks.seed(seed)))
        except KeyError as error:
            raise InputError(
                f"The recipe changes {error.args[0]}, which this model lacks or has in another "
                "shape. Run models.tune on this model instead."
            ) from None

    def __str__(self) -> str:
        return "\n".join(_terminal.wrap(step, "  - ") for step in self.steps()) or "  No change."

    __repr__ = __str__


def _far(factor: float, usual: list[float]) -> bool:
    return not 0.8 * min(usual) <= factor <= 1.25 * max(usual)
