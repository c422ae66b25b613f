"""The keywords that a call hands on to the runner, to `measure` or to `run_chains`."""

from typing import TypedDict

from numpy.typing import DTypeLike

from nnft._files import PathLike
from nnft._memory import Memory
from nnft.jobs.scope import Executor
from nnft.sampling._chains.chain import Observables


class JobOptions(TypedDict, total=False):
    """Where a long job runs, and the file that keeps its work."""

    executor: Executor
    checkpoint: PathLike | None


class MeanOptions(JobOptions, total=False):
    """Those of `measure` that apply to any mean."""

    rtol: float | None
    atol: float | None
    max_samples: int
    dtype: DTypeLike
    memory: Memory


class DrawOptions(TypedDict, total=False):
    """Those of `measure` that choose how an ensemble is drawn."""

    estimator: str
    method: str
    dtype: DTypeLike


class MomentOptions(MeanOptions, DrawOptions, total=False):
    """Both, for the moments of a field."""


class ChainSettings(TypedDict, total=False):
    """Those of `run_chains` that shape the run."""

    chains: int | None
    warmup: int | None
    rtol: float | None
    atol: float | None
    max_steps: int | None
    observables: Observables | None
    keep: int
    memory: Memory
