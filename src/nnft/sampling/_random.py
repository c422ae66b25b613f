"""Standard normal numbers, several times faster on CPU than `jax.random.normal`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from nnft.algebra.elementary import economised, polynomial
from nnft.jobs.hardware import cpu_barrier

# Series in x², each to about 1e-11: well within the spacing of 32-bit uniform numbers.
_SINE = economised([(-1) ** n / math.factorial(2 * n + 1) for n in range(16)], math.pi**2, 7)
_COSINE = economised([(-1) ** n / math.factorial(2 * n) for n in range(16)], math.pi**2, 8)
_ARTANH = economised([1 / (2 * n + 1) for n in range(16)], (3 - 8**0.5) ** 2, 5)
_KEY_STEP = np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32)


def normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Box–Muller on 32-bit words, so the tails end at 6.8σ.

    Uniform u and v give two normal numbers, √(−2 ln u)·sin 2πv and √(−2 ln u)·cos 2πv.

    The logarithm, sine and cosine are polynomials, because XLA does not vectorise its float64
    versions on CPU.
    """
    if not _has_64_bits():
        return jax.random.normal(key, shape, jax.dtypes.canonicalize_dtype(dtype))
    *leading, last = shape
    words = _words(key, (*leading, (last + 1) // 2))
    radius = jnp.sqrt(-2 * _log(_uniform(words >> 12).astype(dtype)))
    angle = 2 * math.pi * (_uniform(words << 20) - 0.5).astype(dtype)
    pair = [radius * angle * polynomial(_SINE, angle**2), radius * polynomial(_COSINE, angle**2)]
    return jnp.concatenate(pair, axis=-1)[..., :last]


def uniform_pairs(key: PRNGKeyArray, count: int) -> Array:
    """Uniform numbers of 32 bits, shape (2, count): one run of the cipher gives two."""
    if not _has_64_bits():
        return jax.random.uniform(key, (2, count), minval=2.0**-33)
    words = _words(key, (count,))
    return _uniform(jnp.stack([words >> 12, words << 20]))


def next_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Another threefry key, by one addition where `jax.random.split` would run the cipher.

    Threefry's streams are unrelated for any two distinct keys, however similar those are.
    """
    return jax.random.wrap_key_data(jax.random.key_data(key) + _KEY_STEP, impl="threefry2x32")


def _has_64_bits() -> bool:
    """Without x64, JAX cuts the words below in half. Its own generators then stand in."""
    return jnp.result_type(float) == jnp.float64


def _words(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """`jax.random.bits` of 64 bits. JAX 0.10 runs its rounds as a loop over memory on CPU.

    Fusing them takes a quarter off the time of every draw. Later versions do so themselves.
    """
    data = jax.random.key_data(key)
    if jax.__version_info__ >= (0, 11) or data.shape != (2,) or math.prod(shape) >= 2**32:
        return jax.random.bits(key, shape, jnp.uint64)
    first, second = data
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)

    def threefry(zero: Array, _: Array) -> Array:
        counts = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + zero
        a, b = first, counts + second
        for group in range(5):
            for turn in (17, 29, 16, 24) if group % 2 else (13, 15, 26, 6):
                a = a + b
                b = a ^ (b << turn | b >> 32 - turn)
            a, b = a + keys[(group + 1) % 3], b + (keys[(group + 2) % 3] + (group + 1))
        return a.astype(jnp.uint64) << 32 | b

    # A loop of one turn that XLA cannot see through, or it would repeat the rounds for each use.
    once = cpu_barrier(np.uint32(1))
    return lax.fori_loop(np.uint32(0), once, threefry, jnp.zeros(shape, jnp.uint64))


def _uniform(words: Array) -> Array:
    """(k + ½)/2³², where k is bits 20 to 51, by writing k into the mantissa of 1.0."""
    bits = (words & np.uint64(0x000F_FFFF_FFF0_0000)) | np.uint64(0x3FF0_0000_0008_0000)
    return lax.bitcast_convert_type(bits, jnp.float64) - 1


def _log(x: Array) -> Array:
    """ln x for positive normal numbers, from x = m·2ᵉ with m between √½ and √2."""
    if x.dtype != jnp.float64:
        return jnp.log(x)
    root_half = np.float64(0.5**0.5).view(np.uint64)
    bits = lax.bitcast_convert_type(x, jnp.uint64) + (np.float64(1).view(np.uint64) - root_half)
    # Writing the exponent into the mantissa of 2⁵² converts it without a scalar instruction.
    exponent = lax.bitcast_convert_type((bits >> 52) | np.float64(2**52).view(np.uint64), x.dtype)
    m = lax.bitcast_convert_type((bits & np.uint64(2**52 - 1)) + root_half, x.dtype)
    s = (m - 1) / (m + 1)
    return (exponent - (2.0**52 + 1023)) * math.log(2) + 2 * s * polynomial(_ARTANH, s * s)
