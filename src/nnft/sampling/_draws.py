"""Numbered draws from an ensemble. Draw i depends on the seed and on i, and on nothing else."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from nnft import _checks, _memory, _seeds
from nnft._batching import fill_rows
from nnft._memory import Memory
from nnft.errors import InputError, NumericalError
from nnft.jobs.devices import full_precision
from nnft.jobs.hardware import hardware, jit_with_cpu_options
from nnft.jobs.runner import run
from nnft.jobs.scope import section
from nnft.sampling._ensemble import Cost

Draw = Callable[[PRNGKeyArray, Array], Array]

_BATCHES_WORTH_A_CALL = 128
_HOST_DRAWS = 64
_LIVE_ARRAYS = 8
# Threefry gives unrelated streams for any two distinct keys, and an odd stride never repeats one.
_KEY_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_global_generators = threading.Lock()


class Drawer:
    """Evaluates `draw(key, x)` for any draw numbers, with one compiled program."""

    def __init__(self, draw: Draw, x: np.ndarray, cost: Cost, seed: int, memory: Memory) -> None:
        peak = max(cost.peak, cost.kept)
        draw_bytes = _LIVE_ARRAYS * peak * x.itemsize
        _memory.within_budget("One draw", draw_bytes, memory, "Use fewer inputs or less width")
        at_once = _memory.memory_bytes(memory) // draw_bytes
        # A batch is drawn at once, under vmap. One compiled call loops over up to `_capacity`.
        sizes = hardware()
        numbers, most = sizes.batch_numbers, sizes.batches_per_call
        fitting = min(numbers // peak, at_once // sizes.nominal_workers)
        self.batch = max(1, min(fitting, sizes.largest_batch))
        self.workers = at_once // self.batch
        # Array shapes must not depend on cost.total, or a change of depth would recompile.
        roomy = most * self.batch * cost.kept <= 32 * numbers
        self._capacity = most if roomy and at_once > 8 * self.batch else 1
        batches = _BATCHES_WORTH_A_CALL * numbers // (self.batch * (cost.total + peak))
        self.per_call = self.batch * max(1, min(batches, self._capacity))
        self.dtype = x.dtype
        self._on_host = getattr(getattr(draw, "__self__", None), "on_host", False)
        self._first_key = _seeds.spawn(seed, dtype=np.uint64)
        if self._on_host:  # such code seeds global generators, so it draws one at a time
            self.workers, self.batch, self.per_call = 1, 1, _HOST_DRAWS
            self._draw_on_host: Callable[[Array], Array] = lambda key: _one_array(
                draw(key, cast(Array, x))
            )
            return
        with full_precision():
            arrays, rest = eqx.partition((draw, x), eqx.is_array)
            self._arguments = eqx.combine(jax.device_put(arrays), rest)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        parts = []
        for start in range(0, len(numbers), self.per_call):
            wanted = numbers[start : start + self.per_call]
            keys = self._first_key + _KEY_STRIDE * wanted.astype(np.uint64)
            if self._on_host:
                with _global_generators:
                    parts.append(
                        np.stack([self._draw_on_host(cast(Array, int(key))) for key in keys])
                    )
                continue
            padded = np.resize(keys, (self._capacity, self.batch))
            batches = np.asarray(math.ceil(len(wanted) / self.batch))
            with full_precision():
                drawn = np.asarray(_draw_batches(*self._arguments, padded, batches))
            parts.append(drawn.reshape(-1, *drawn.shape[2:])[: len(wanted)])
        draws = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if not np.isfinite(draws).all():
            raise NumericalError(
                f"A draw is infinite or NaN in {self.dtype}: the signal overflows on its way "
                "through the network, or a function of yours is not defined there. Check that, or "
                "lower sigma_w, the depth or the size of the inputs."
            )
        return draws


def _one_array(drawn: Array) -> Array:
    if isinstance(drawn, Mapping):
        raise InputError(
            "The ensemble's `draw` returns a dictionary, but this call needs one array. Average "
            "its parts with sampling.expect."
        )
    return drawn


# Higher levels unroll the generator's loops, which doubles compile time for a few % of speed.
@jit_with_cpu_options(xla_backend_optimization_level=1)
def _draw_batches(draw: Draw, x: Array, keys: Array, batches: Array) -> Array:
    """The draws for the first `batches` rows of `keys`; the other rows are left zero."""

    @jax.vmap
    def draw_batch(key: Array) -> Array:
        words = lax.bitcast_convert_type(key, jnp.uint32)
        return _one_array(draw(jax.random.wrap_key_data(words, impl="threefry2x32"), x))

    if len(keys) == 1:  # an accelerator would wait for the host at each turn of the loop
        return draw_batch(keys[0])[None]
    return fill_rows(lambda row: draw_batch(keys[row]), batches, len(keys))


def collect(
    draw: Draw, x: np.ndarray, cost: Cost, *, samples: int, seed: int, memory: Memory
) -> np.ndarray:
    """Draws 0 … samples − 1 of `draw(key, x)`, stacked. `draw` should be a pytree."""
    samples = _checks.integer("samples", samples)
    drawer = Drawer(draw, x, cost, seed, memory)
    record, step = section("collect", draw, x, seed), drawer.per_call
    kept = record.state.get("draws", ())
    if len(kept) >= samples:
        return kept[:samples].copy()
    starts = range(len(kept) // step * step, samples, step)
    draws = np.empty(0)

    def numbers(chunk: int) -> np.ndarray:
        return np.arange(starts[chunk], min(starts[chunk] + step, samples))

    parts = run(drawer, len(starts), "Sampling", item=numbers, most_workers=drawer.workers)
    for start, part in zip(starts, parts, strict=True):
        if not len(draws):
            _memory.within_ram(
                f"Keeping {samples:,} draws of shape {part.shape[1:]}",
                samples * part[0].nbytes * (2 if record.kept else 1),
                "Ask for fewer `samples`, or use nnft.measure, which keeps none",
            )
            draws = np.empty((samples, *part.shape[1:]), part.dtype)
            draws[:start] = kept[:start] if start else 0
        draws[start:][: len(part)] = part
        with record.changing():
            record.state["draws"] = draws[: start + len(part)]
    return draws.copy() if record.kept else draws
