"""The keywords that a measurement hands on to `correlator`."""

from nnft.sampling._options import JobOptions


class CountOptions(JobOptions, total=False):
    """How many networks are drawn, and where."""

    samples: int | None


class RunOptions(CountOptions, total=False):
    """With the seed."""

    seed: int


class EstimatorOptions(RunOptions, total=False):
    """With the estimator."""

    estimator: str
