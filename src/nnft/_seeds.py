"""From a user's seed to random streams. Checkpoints hold draws of these, so they never change."""

import numpy as np

from nnft import _checks


def generator(seed: int, *stream: int) -> np.random.Generator:
    """The seed's own generator or, with `stream` numbers, one that is independent of it."""
    return np.random.default_rng([_checks.seed(seed), *stream])


def spawn(seed: int, *stream: int, count: int = 1, dtype: type = np.uint32) -> np.ndarray:
    """Seeds for `count` independent parts of one job. A larger count begins with the same."""
    return np.random.SeedSequence([_checks.seed(seed), *stream]).generate_state(count, dtype)


def offset(seed: int, number: int) -> int:
    """The seed of point `number` in a scan. Other jobs use `spawn`, whose seeds never overlap."""
    return (seed + number) % 2**63


def chunk_generator(seed: int, chunk: int) -> np.random.Generator:
    """A faster generator, for one chunk of a job whose time goes into NumPy's draws."""
    return np.random.Generator(np.random.SFC64([chunk, seed]))
